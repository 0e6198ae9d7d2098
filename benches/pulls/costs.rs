//! What a pull pays for the guarantees: for TLS on loopback, and on the disk for a whole image.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use nearpull_testkit::{
    Finish, GIB, Image, PATIENCE, Registry, eventually,
    real::{CriNode, Disk, Release, run},
};

use crate::{
    APP, Bench, HOST,
    cold::LARGE,
    machine::{mib, reclaim_memory},
    table::{Table, seconds},
};

fn pull(node: &CriNode) -> f64 {
    seconds(|| drop(node.start_pull(&format!("{HOST}/{APP}:v1"), None, PATIENCE).wait().unwrap()))
}

fn registry_with_image() -> (Registry, Image) {
    let (registry, image) = (Registry::start(), Image::unpackable(&LARGE));
    registry.push(APP, "v1", &image);
    (registry, image)
}

/// Noise is the fastest thing to unpack, so the transport counts for most.
pub fn tls(bench: &Bench) -> Vec<Table> {
    let (registry, image) = registry_with_image();
    let columns = ["Cold pull, s", "Warm pull, s", "A hit with curl, GiB/s"];
    let table = bench.measure("Without unpacking", columns, &["http", "https"], |&scheme| {
        let disk = bench.sandbox.disk(4 * GIB);
        let start_node = || CriNode::start(&bench.sandbox, Release::V2, disk.path(), "");
        let daemon =
            bench.nearpull(&registry).listen(&["127.0.0.1:7439"]).cache_in(disk.path().join("cache")).start();
        let [cold, warm] = [(); 2].map(|()| {
            let node = start_node();
            node.route(HOST, (scheme == "http").then(|| daemon.address()), &registry.url());
            if scheme == "https" {
                let setup = daemon
                    .setup
                    .clone()
                    .set("runtime.kind", "containerd")
                    .set("runtime.hosts_dir", node.hosts_dir());
                let setup =
                    setup.set("runtime.containerd_config", node.hosts_dir().with_file_name("config.toml"));
                let mut install = setup.program();
                install
                    .args(["install", "--config"])
                    .arg(setup.config_file())
                    .arg("--cache-dir")
                    .arg(setup.cache_dir());
                assert!(install.finish().status.success());
            }
            run("sync");
            reclaim_memory(4 * image.size());
            let seconds = pull(&node);
            daemon.wait_until_stored(HOST, image.blobs());
            seconds
        });
        let layer = image.layers.iter().max_by_key(|layer| layer.size()).unwrap();
        let url = format!("{scheme}://{}/v2/{APP}/blobs/{}?ns={HOST}", daemon.address(), layer.digest());
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--silent", "--insecure"]);
        (0..8).for_each(|_| _ = curl.args(["--output", "/dev/null", &url]));
        let hits = seconds(|| assert!(curl.finish().status.success()));
        [cold, warm, (8 * layer.size()) as f64 / GIB as f64 / hits]
    });
    vec![table.with_speed_up()]
}

pub fn bytes_written(disk: &Disk) -> u64 {
    let device = disk.path().metadata().unwrap().dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let stat = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).unwrap();
    stat.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
}

/// Once containerd has every blob and all is synced.
pub fn disk(bench: &Bench) -> Vec<Table> {
    let (registry, _) = registry_with_image();
    let ways = ["containerd alone", "nearpull, unpacking"];
    vec![bench.measure("One ext4 file system", ["MiB stored", "MiB written"], &ways, |&way| {
        let disk = bench.sandbox.disk(8 * GIB);
        let node = CriNode::start(&bench.sandbox, Release::V2, disk.path(), "");
        let nearpull = (way == ways[1]).then(|| {
            let daemon =
                node.with_unpacking(bench.nearpull(&registry)).cache_in(disk.path().join("cache")).start();
            let agent = daemon.setup.start_agent();
            agent.wait_for_log("ready to unpack");
            (daemon, agent)
        });
        node.route(HOST, nearpull.as_ref().map(|(daemon, _)| daemon.address()), &registry.url());
        run("sync");
        let (free, written) = (disk.free(), bytes_written(&disk));
        pull(&node);
        nearpull.iter().for_each(|(_, agent)| agent.wait_for_log("unpacked an image"));
        eventually("the image is whole", || !node.ctr(&["images", "check"]).contains("incomplete"));
        run("sync");
        [mib(free - disk.free()), mib(bytes_written(&disk) - written)]
    })]
}
