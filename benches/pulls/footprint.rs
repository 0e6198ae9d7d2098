//! Start-up time and memory, and how they grow.

use std::{
    fmt::{self, Display},
    fs::File,
    io::Write,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nearpull_testkit::{
    Authority, Blob, Call, Client, Connection, Daemon, GIB, KIB, MIB, PATIENCE, Port, Process, Registry,
    Setup, eventually, in_parallel,
};

use crate::{
    APP, Bench, HOST,
    cache::Kind,
    machine::{mib, reclaim_memory},
    nginx::Nginx,
    table::{Table, seconds},
    warm::push,
};

const OBJECTS: usize = 100_000;

fn tiny_blobs(registry: &Registry, count: usize) -> Vec<Blob> {
    (0..count).map(|_| push(registry, KIB)).collect()
}

fn request_all(client: &Client, blobs: &[Blob]) {
    const CLIENTS: usize = 16;
    in_parallel(CLIENTS, |first| {
        let connection = Connection::open(client.blob(&blobs[0]).address).unwrap();
        blobs.iter().skip(first).step_by(CLIENTS).fold(connection, |connection, blob| {
            connection.send("GET", &client.blob(blob)).unwrap().verify(blob).unwrap()
        })
    });
}

/// A stopped daemon's setup. It has fetched the first blob; the others are put beside it as it would have left
/// them, which spares a sync for each.
fn filled(bench: &Bench, registry: &Registry, port: &Port, blobs: &[Blob]) -> Setup {
    let mut daemon = bench.nearpull(registry).listen(&[port.address()]).start();
    daemon.client(HOST, APP).blob(&blobs[0]).get().assert_is(&blobs[0]);
    daemon.stop();
    let mode = daemon.blob_file(HOST, &blobs[0]).metadata().unwrap().mode();
    for blob in &blobs[1..] {
        let file = File::options().write(true).create_new(true).mode(mode).open(daemon.blob_file(HOST, blob));
        file.unwrap().write_all(&blob.bytes()).unwrap();
    }
    daemon.setup.clone()
}

/// Milliseconds from exec to a whole answer.
fn first_hit(command: &mut Command, call: &Call, blob: &Blob) -> (Process, f64) {
    let start = Instant::now();
    let process = Process::spawn(command);
    while !call.try_open("GET").is_ok_and(|response| response.verify(blob).is_ok()) {
        assert!(start.elapsed() < PATIENCE, "no hit");
        thread::sleep(Duration::from_micros(200));
    }
    (process, start.elapsed().as_secs_f64() * 1e3)
}

/// Waits until the process has used no CPU for a while.
fn settle(process: &Process) {
    eventually("it is idle", || {
        let before = process.cpu_time();
        thread::sleep(Duration::from_millis(300));
        process.cpu_time() == before
    });
}

pub fn start(bench: &Bench) -> Vec<Table> {
    let (registry, port) = (Registry::start(), Port::reserve());
    let blobs = tiny_blobs(&registry, OBJECTS);
    let [tenth, whole] =
        [OBJECTS / 10, OBJECTS].map(|count| filled(bench, &registry, &port, &blobs[..count]));
    let mut nginx = Nginx::start(&registry);
    let [ours, theirs] = [port.address(), nginx.address()].map(|address| Client::new(address, APP).ns(HOST));
    request_all(&theirs, &blobs);
    nginx.process.stop();
    registry.stop();

    let subjects = ["nearpull, 10,000 objects", "nearpull, 100,000 objects", "nginx, 100,000 objects"];
    let columns = ["Exec to first hit, ms", "CPU seconds to scan", "MiB after the scan"];
    vec![bench.measure("Start", columns, &subjects, |subject| {
        if *subject == subjects[2] {
            let (mut process, time) = first_hit(&mut nginx.command(), &theirs.blob(&blobs[0]), &blobs[0]);
            process.stop();
            // Its scan starts a minute later.
            return [time, f64::NAN, f64::NAN];
        }
        let setup = if *subject == subjects[0] { &tenth } else { &whole };
        let (process, time) = first_hit(&mut setup.command(), &ours.blob(&blobs[0]), &blobs[0]);
        settle(&process);
        [time, process.cpu_time().as_secs_f64(), mib(process.memory())]
    })]
}

/// Seconds for one client a blob, all at once.
fn get_each(daemon: &Daemon, blobs: &[Blob]) -> f64 {
    let client = daemon.client(HOST, APP);
    seconds(|| {
        drop(in_parallel(blobs.len(), |index| {
            client.blob(&blobs[index]).open().verify(&blobs[index]).unwrap()
        }))
    })
}

/// So many clients, each on a cold blob of its own.
struct Crowd {
    kind: Kind,
    clients: usize,
    is_on_tls: bool,
}

impl Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == Kind::Baseline {
            write!(f, "{}, ", self.kind)?;
        }
        match (self.clients, self.is_on_tls) {
            (0, _) => write!(f, "idle"),
            (clients, false) => write!(f, "{clients} clients, each on a cold 8 MiB blob"),
            (clients, true) => write!(f, "{clients} clients, and a registry on TLS"),
        }
    }
}

pub fn memory(bench: &Bench) -> Vec<Table> {
    let authority = Authority::generate();
    let (plain, on_tls) = (Registry::start(), Registry::with().tls(&authority).start());
    let blobs: Vec<_> = (0..256).map(|_| push(&plain, 8 * MIB)).collect();
    blobs.iter().for_each(|blob| on_tls.push_blob(APP, blob));
    let builds = || bench.caches().into_iter().filter(|kind| matches!(kind, Kind::Nearpull | Kind::Baseline));
    let crowds: Vec<_> = [(0, false), (26, false), (256, false), (256, true)]
        .into_iter()
        .flat_map(|(clients, is_on_tls)| builds().map(move |kind| Crowd { kind, clients, is_on_tls }))
        .collect();
    vec![bench.measure(&Kind::Nearpull.to_string(), ["Peak MiB", "Seconds"], &crowds, |crowd| {
        let setup = bench.build(crowd.kind, if crowd.is_on_tls { &on_tls } else { &plain });
        let daemon = setup.set("upstream.ca_files", [authority.file()]).start();
        settle(&daemon);
        let seconds = (crowd.clients > 0).then(|| {
            reclaim_memory(3 * GIB);
            get_each(&daemon, &blobs[..crowd.clients])
        });
        [mib(daemon.peak_memory()), seconds.unwrap_or(f64::NAN)]
    })]
}

pub fn scale(bench: &Bench) -> Vec<Table> {
    let registry = Registry::start();
    let blobs = [GIB, 10 * GIB].map(|size| [push(&registry, size)]);
    let subjects = ["1 GiB, stored", "10 GiB, stored", "1 GiB, through a window", "10 GiB, through a window"];
    let columns = ["Peak MiB", "Seconds", "The disk alone, s"];
    vec![bench.measure("One cold blob", columns, &subjects, |subject| {
        let blob = &blobs[usize::from(subject.starts_with("10"))];
        let fetch = |setup: Setup| {
            let daemon = setup.start();
            (get_each(&daemon, blob), mib(daemon.peak_memory()))
        };
        if subject.ends_with("window") {
            let (cold, peak) = fetch(bench.nearpull(&registry).set("cache.max_size", "256MiB"));
            return [peak, cold, f64::NAN];
        }
        reclaim_memory(blob[0].size() + GIB);
        let (cold, peak) = fetch(bench.nearpull(&registry));
        [peak, cold, seconds(|| reclaim_memory(blob[0].size()))]
    })]
}
