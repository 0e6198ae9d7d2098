//! One write that takes long costs only its own download. strace holds it up.

use std::process::Command;

use nearpull_testkit::{Blob, Fault, Gate, KIB, MIB, Process, Registry, When, real::Sandbox};

use crate::{APP, HOST, nearpull};

const WRITES: &str = "write,writev,pwrite64,pwritev,pwritev2";

#[test]
fn a_stuck_write_to_one_staging_file_leaves_the_other_downloads_cached() {
    let _sandbox = Sandbox::enter();
    let (registry, stuck, running, later) =
        (Registry::start(), Blob::generate(4 * MIB), Blob::generate(4 * MIB), Blob::generate(MIB));
    let (before_stuck_write, before_other_writes) = (Gate::closed(), Gate::closed());
    [&stuck, &running, &later].into_iter().for_each(|blob| registry.push_blob(APP, blob));
    registry.always(When::blob(&stuck), Fault::HoldAt(KIB, before_stuck_write.clone()));
    registry.always(When::blob(&running), Fault::HoldAt(KIB, before_other_writes.clone()));
    let daemon = nearpull(&registry.url()).set("upstream.stall_timeout", "5m").start();
    let client = daemon.client(HOST, APP);
    let mut of_stuck = client.blob(&stuck).open();
    of_stuck.verify_to(&stuck, KIB).unwrap();
    let [staging_file] = daemon.files("v1/staging").try_into().unwrap();
    let of_running = client.blob(&running).open();

    let mut strace = Command::new("strace");
    strace.args(["-f", "-o", "/dev/null", "-p", &daemon.id().to_string(), "-P"]).arg(staging_file);
    strace.args([format!("--trace={WRITES}"), format!("--inject={WRITES}:delay_enter=300s")]);
    let strace = Process::spawn(&mut strace);
    strace.wait_for_log("attached");
    before_stuck_write.open();
    // This ends only once the proxy has given up on the write, which is still stuck.
    of_stuck.verify(&stuck).unwrap();
    before_other_writes.open();

    of_running.verify(&running).unwrap();
    client.blob(&later).open().verify(&later).unwrap();
    daemon.wait_until_stored(HOST, [&running, &later]);
    assert!(!daemon.blob_file(HOST, &stuck).exists(), "the write was not held up");
}
