//! Pulls into an empty cache, as on a new node.

use std::time::Duration;

use nearpull_testkit::{Blob, GIB, Image, KIB, MIB, Registry, in_parallel};

use crate::{
    APP, Bench,
    cache::Kind,
    machine::{idle_seconds, mib, reclaim_memory},
    table::{Table, seconds},
};

pub const LARGE: [u64; 4] = [160 * MIB, 24 * MIB, 8 * MIB, MIB];
pub const LATENCY: Duration = Duration::from_millis(30);

pub fn distant_registry() -> Registry {
    Registry::with().latency(LATENCY).connection_rate(20 * MIB).start()
}

pub fn large(bench: &Bench) -> Vec<Table> {
    vec![
        pulls(
            bench,
            "Cold, layers of 160, 24, 8 and 1 MiB",
            &bench.direct_and_caches(),
            &distant_registry(),
            &LARGE,
            1,
        )
        .with_speed_up(),
    ]
}

pub fn small(bench: &Bench) -> Vec<Table> {
    let layers = [2 * MIB, 64 * KIB, 64 * KIB].repeat(10);
    vec![
        pulls(
            bench,
            "Cold, thirty small layers",
            &bench.direct_and_caches(),
            &distant_registry(),
            &layers,
            1,
        )
        .with_speed_up(),
    ]
}

pub fn crowd(bench: &Bench) -> Vec<Table> {
    vec![pulls(bench, "Cold, 40 clients at once", &bench.caches(), &distant_registry(), &LARGE, 40)]
}

pub fn capped_link(bench: &Bench) -> Vec<Table> {
    let registry = Registry::with().latency(LATENCY).total_rate(50 * MIB).start();
    vec![
        pulls(bench, "Cold, 50 MiB/s in total", &bench.direct_and_caches(), &registry, &LARGE, 1)
            .with_speed_up(),
    ]
}

fn pulls(
    bench: &Bench,
    title: &str,
    kinds: &[Kind],
    registry: &Registry,
    layers: &[u64],
    clients: usize,
) -> Table {
    let image = Image::new(layers);
    registry.push(APP, "v1", &image);
    bench.measure(title, ["Seconds", "Registry traffic / image"], kinds, |&kind| {
        let cache = bench.start(kind, registry);
        let seconds = seconds(|| drop(in_parallel(clients, |_| cache.client.pull("v1", &image).unwrap())));
        [seconds, registry.bytes_sent() as f64 / image.size() as f64]
    })
}

pub fn fast_registry(bench: &Bench) -> Vec<Table> {
    let registry = Registry::start();
    let cases = [("Cold, no cap, one blob of 1 GiB", 1), ("Cold, no cap, four blobs of 256 MiB", 4)];
    let tables = cases.map(|(title, count)| {
        let blobs: Vec<_> = (0..count).map(|_| Blob::generate(GIB / count)).collect();
        blobs.iter().for_each(|blob| registry.push_blob(APP, blob));
        let columns = ["MiB/s", "% of one core's SHA-256 rate", "Cache's CPU seconds / GiB", "Idle cores"];
        bench.measure(title, columns, &bench.direct_and_caches(), |&kind| {
            // Generating a blob is hashing it, from the processor's cache.
            let hash_rate = mib(GIB / 4) / seconds(|| drop(Blob::generate(GIB / 4)));
            let cache = bench.start(kind, &registry);
            reclaim_memory(2 * GIB);
            let (cpu, idle) = (cache.cpu_seconds(), idle_seconds());
            let skip = |index: usize| cache.client.blob(&blobs[index]).open().skip().unwrap();
            let seconds = seconds(|| drop(in_parallel(blobs.len(), skip)));
            let (idle, cpu) = (idle_seconds() - idle, cache.cpu_seconds() - cpu);
            blobs.iter().for_each(|blob| cache.get(blob));
            let rate = mib(GIB) / seconds;
            [rate, 100.0 * rate / hash_rate, cpu, idle / seconds]
        })
    });
    tables.into()
}
