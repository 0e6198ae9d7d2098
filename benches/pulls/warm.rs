//! Hits.

use std::{
    fs::File,
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use nearpull_testkit::{Blob, Call, Connection, GIB, Image, KIB, MIB, Registry, in_parallel, real::run};
use rustix::fs::{Advice, fadvise};

use crate::{
    APP, Bench,
    cache::Cache,
    machine::reclaim_memory,
    table::{Table, seconds},
};

const RUN: Duration = Duration::from_secs(2);

pub fn push(registry: &Registry, size: u64) -> Blob {
    let blob = Blob::generate(size);
    registry.push_blob(APP, &blob);
    blob
}

fn warmed(bench: &Bench, registry: &Registry, blob: &Blob) -> Vec<Cache> {
    let caches: Vec<_> = bench.caches().into_iter().map(|kind| bench.start(kind, registry)).collect();
    caches.iter().for_each(|cache| cache.warm(registry, blob));
    caches
}

pub fn large(bench: &Bench) -> Vec<Table> {
    let registry = Registry::start();
    let blob = push(&registry, 64 * MIB);
    let caches = warmed(bench, &registry, &blob);
    let tables = [3, 32].map(|clients| {
        let columns = ["GiB/s", "CPU seconds / GiB", "GiB/s, every byte compared"];
        bench.measure(&format!("Warm, 64 MiB, {clients} clients"), columns, &caches, |cache| {
            let ([rate, cpu], [checked, _]) =
                (stream(cache, &blob, clients, false), stream(cache, &blob, clients, true));
            [rate, cpu, checked]
        })
    });
    // Not zero: in a run that outlasts `public_ttl`, the access gate asks for one byte.
    assert!(registry.bytes_sent() < KIB, "all were hits");
    tables.into()
}

/// GiB a second, and the cache's CPU seconds a GiB. Reading the bytes costs the clients more than sending them
/// costs a cache that has `sendfile`, so only a run that drops them unread is not limited by its clients.
fn stream(cache: &Cache, blob: &Blob, clients: usize, compare: bool) -> [f64; 2] {
    let (call, cpu, start) = (cache.client.blob(blob), cache.cpu_seconds(), Instant::now());
    let counts = in_parallel(clients, |_| {
        let (mut connection, mut count) = (Connection::open(call.address).unwrap(), 0);
        while start.elapsed() < RUN {
            let response = connection.send("GET", &call).unwrap();
            connection = if compare { response.verify(blob) } else { response.skip() }.unwrap();
            count += 1;
        }
        count
    });
    let gib = (counts.iter().sum::<u64>() * blob.size()) as f64 / GIB as f64;
    [gib / start.elapsed().as_secs_f64(), (cache.cpu_seconds() - cpu) / gib]
}

/// None of the blob is in memory, so nearpull checks every chunk as it reads it.
pub fn from_disk(bench: &Bench) -> Vec<Table> {
    let registry = Registry::start();
    let blob = push(&registry, 512 * MIB);
    let caches = warmed(bench, &registry, &blob);
    vec![bench.measure("512 MiB from the disk", ["GiB/s", "CPU seconds / GiB"], &caches, |cache| {
        forget_pages(cache.dir().unwrap());
        reclaim_memory(GIB);
        let (gib, cpu) = (blob.size() as f64 / GIB as f64, cache.cpu_seconds());
        let seconds = seconds(|| drop(cache.client.blob(&blob).open().skip().unwrap()));
        [gib / seconds, (cache.cpu_seconds() - cpu) / gib]
    })]
}

pub fn small(bench: &Bench) -> Vec<Table> {
    let (registry, image) = (Registry::start(), Image::new(&[64 * KIB; 8]));
    registry.push(APP, "v1", &image);
    let caches = warmed(bench, &registry, &image.layers[0]);
    let table = |title, content: &Blob, call: &dyn Fn(&Cache) -> Call| {
        bench.measure(title, ["Requests/s", "CPU µs / request"], &caches, |cache| {
            call(cache).get().assert_is(content);
            let figures = wrk(cache, &call(cache));
            call(cache).get().assert_is(content);
            figures
        })
    };
    vec![
        table("Warm manifest, 64 connections", &image.manifest.content, &|cache| {
            cache.client.manifest(image.digest())
        }),
        table("Warm 64 KiB blob, 64 connections", &image.layers[0], &|cache| {
            cache.client.blob(&image.layers[0])
        }),
    ]
}

fn wrk(cache: &Cache, call: &Call) -> [f64; 2] {
    let cpu = cache.cpu_seconds();
    let mut wrk = Command::new("wrk");
    wrk.args(["--threads=1", "--connections=64", &format!("--duration={}s", RUN.as_secs()), "--header"]);
    wrk.arg(format!("Accept: {}", call.headers.get("accept").unwrap_or("*/*")));
    let output = wrk.arg(format!("http://{}{}", call.address, call.target)).output().expect("cannot run wrk");
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && !report.contains("Non-2xx"), "{report}");
    let number = |text: Option<&str>| text.unwrap().parse::<f64>().unwrap();
    let count = number(report.split_once(" requests in").unwrap().0.split_whitespace().last());
    let rate = number(report.split_once("Requests/sec:").unwrap().1.split_whitespace().next());
    [rate, (cache.cpu_seconds() - cpu) * 1e6 / count]
}

pub fn while_busy(bench: &Bench) -> Vec<Table> {
    let registry = Registry::start();
    let small = push(&registry, 64 * KIB);
    let [on_disk, arriving] = [128 * MIB, 512 * MIB].map(|size| [(); 2].map(|()| push(&registry, size)));
    let columns = ["99th percentile, ms", "Median, ms", "Seconds for the large blobs"];
    vec![bench.measure("A 64 KiB hit on a busy node", columns, &bench.caches(), |&kind| {
        let cache = bench.start(kind, &registry);
        on_disk.iter().chain([&small]).for_each(|blob| cache.warm(&registry, blob));
        forget_pages(cache.dir().unwrap());
        cache.get(&small);
        reclaim_memory(2 * GIB);
        let busy = AtomicBool::new(true);
        thread::scope(|scope| {
            let hits = scope.spawn(|| hit_times(&cache, &small, &busy));
            let large: Vec<_> = on_disk.iter().chain(&arriving).collect();
            let seconds = seconds(|| drop(in_parallel(large.len(), |index| cache.get(large[index]))));
            busy.store(false, Relaxed);
            let times = hits.join().unwrap();
            [times[times.len() * 99 / 100], times[times.len() / 2], seconds]
        })
    })]
}

/// Sorted milliseconds.
fn hit_times(cache: &Cache, blob: &Blob, busy: &AtomicBool) -> Vec<f64> {
    let call = cache.client.blob(blob);
    let (mut connection, mut times) = (Connection::open(call.address).unwrap(), Vec::new());
    while busy.load(Relaxed) {
        let start = Instant::now();
        connection = connection.send("GET", &call).unwrap().verify(blob).unwrap();
        times.push(start.elapsed().as_secs_f64() * 1e3);
        thread::sleep(Duration::from_millis(1));
    }
    times.sort_by(f64::total_cmp);
    times
}

/// Drops a directory's files from the page cache, and nothing else of the machine's.
fn forget_pages(dir: &Path) {
    for path in run(&format!("find {} -type f", dir.display())).lines() {
        if let Ok(file) = File::open(path) {
            file.sync_all().unwrap();
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        }
    }
}
