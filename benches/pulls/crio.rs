//! From the start of a CRI pull to its end: the CRI-O that the variable `CRIO` names, alone and with nearpull unpacking.

use std::time::Duration;

use nearpull_testkit::{
    GIB, Registry,
    real::{Puller, StorageNode},
};

use crate::{
    APP, Bench, HOST,
    images::RealImage,
    table::{Table, seconds},
    unpack::settle,
};

pub fn run(bench: &Bench) -> Vec<Table> {
    [RealImage::FourLayers, RealImage::ThirtyLayers].map(|real| run_on(bench, real)).into()
}

fn run_on(bench: &Bench, real: RealImage) -> Table {
    let (image, registry) = (real.image(), Registry::start());
    registry.push(APP, "v1", &image);
    let (ways, mirror) = (["CRI-O alone", "nearpull, cold", "nearpull, warm"], "127.0.0.1:7439");
    let table = bench.measure(&format!("Image: {real}"), ["Seconds"], &ways, |&way| {
        let (disk, via) = (bench.sandbox.disk(16 * GIB), mirror.parse().ok().filter(|_| way != ways[0]));
        let node =
            StorageNode::start(&bench.sandbox, Puller::Crio, disk.path(), HOST, via, registry.address());
        let setup = node
            .with_unpacking(bench.nearpull(&registry))
            .listen(&[mirror])
            .cache_in(disk.path().join("cache"));
        let nearpull = via.map(|_| (setup.start(), setup.start_agent()));
        if let Some((daemon, agent)) = &nearpull {
            if way == ways[2] {
                image
                    .blobs()
                    .for_each(|blob| drop(daemon.client(HOST, APP).blob(blob).open().skip().unwrap()));
                daemon.wait_until_stored(HOST, image.blobs());
            }
            agent.wait_for_log("ready to unpack");
        }
        settle(&image);
        let time = seconds(|| {
            node.start_pull(&format!("{HOST}/{APP}:v1"), Duration::from_secs(600)).wait().unwrap()
        });
        nearpull.iter().for_each(|(_, agent)| agent.wait_for_log("unpacked an image"));
        [time]
    });
    table.with_speed_up()
}
