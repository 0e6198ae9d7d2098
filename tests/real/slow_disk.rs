//! On a slow disk the runtime does not wait for the cache's copy of a huge layer. strace holds up each sync.

use std::{fs, process::Command};

use nearpull_testkit::{
    Blob, Call, Daemon, Fault, Gate, MIB, Registry, Setup, When, eventually,
    real::{Sandbox, run},
};

use crate::{APP, HOST, nearpull};

const SIZE: u64 = 512 * MIB;
const GIVEN_UP: &str = "the disk is too slow";

struct Node {
    daemon: Daemon,
    registry: Registry,
    blob: Blob,
    _sandbox: Sandbox,
}

impl Node {
    /// Its kernel allows that many dirty pages.
    fn start(dirty_pages: u64, setup: impl Fn(Setup) -> Setup) -> Self {
        let (sandbox, registry, blob) = (Sandbox::enter(), Registry::start(), Blob::generate(SIZE));
        fs::write("/run/vmstat", format!("nr_dirty 0\nnr_dirty_background_threshold {dirty_pages}\n"))
            .unwrap();
        run("mount --bind /run/vmstat /proc/vmstat");
        registry.push_blob(APP, &blob);
        let setup = setup(nearpull(&registry.url()).set("cache.max_size", "1GiB"));
        let (serve, mut strace) = (setup.command(), Command::new("/usr/bin/strace"));
        // The proxy keeps the process's id, and its other calls their speed.
        strace.env_clear().args(["-D", "--seccomp-bpf", "-f", "-o", "/dev/null"]);
        strace.args(["--trace=fdatasync", "--inject=fdatasync:delay_enter=10s"]);
        let daemon = setup.start_as(strace.arg(serve.get_program()).args(serve.get_args()));
        Self { daemon, registry, blob, _sandbox: sandbox }
    }

    fn ask_as(&self, agent: &str) -> Call {
        self.daemon.client(HOST, APP).blob(&self.blob).header("user-agent", agent)
    }

    fn assert_kept(&self) {
        self.daemon.wait_until_stored(HOST, [&self.blob]);
        assert!(!self.daemon.log().contains(GIVEN_UP));
    }
}

#[test]
fn the_rest_of_the_layer_passes_through_memory_and_nothing_is_fetched_twice() {
    let node = Node::start(1, |setup| setup);

    node.ask_as("containerd/2.1.9").open().verify(&node.blob).unwrap();

    node.daemon.wait_for_log(GIVEN_UP);
    assert!(node.daemon.bytes_written() < SIZE - 64 * MIB);
    assert!(node.registry.bytes_sent() < SIZE * 115 / 100);
    eventually("the file is gone", || node.daemon.files("v1/staging").is_empty());
    assert!(!node.daemon.blob_file(HOST, &node.blob).exists());
}

#[test]
fn a_wrong_byte_in_the_part_that_was_written_still_fails_the_response() {
    let node = Node::start(1, |setup| setup);
    node.registry.once(When::blob(&node.blob), Fault::FlipAt(0));

    assert!(node.ask_as("cri-o/1.33.0").open().drain().is_err());

    node.daemon.wait_for_log(GIVEN_UP);
}

#[test]
fn the_copy_stays_if_it_can_wait_in_memory_or_is_kept_or_the_client_is_no_runtime() {
    let (runtime, image) = ("containerd/2.1.9", format!("{HOST}/{APP}"));
    for (dirty_pages, kept, agent) in [(SIZE, &[][..], runtime), (1, &[image], runtime), (1, &[], "curl/8.0")]
    {
        let node = Node::start(dirty_pages, |setup| setup.set("keep.images", kept));

        node.ask_as(agent).open().skip().unwrap();

        node.assert_kept();
    }
}

#[test]
fn the_copy_stays_while_another_reads_it() {
    let (node, gate) = (Node::start(1, |setup| setup), Gate::closed());
    node.registry.always(When::blob(&node.blob), Fault::HoldAt(MIB, gate.clone()));
    let [first, second] = [(); 2].map(|()| node.ask_as("containerd/2.1.9").open());

    gate.open();
    first.skip().unwrap();
    second.skip().unwrap();

    node.assert_kept();
}
