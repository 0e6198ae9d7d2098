//! `nearpull serve` with no arguments, which needs a network and a `/var/lib` of its own.

use std::path::Path;

use nearpull_testkit::{
    Call, Daemon, Setup, eventually,
    real::{Sandbox, run},
};

fn serve(_: &Sandbox) -> Daemon {
    run("mount -t tmpfs tmpfs /var/lib");
    let setup = Setup::new(env!("CARGO_BIN_EXE_nearpull"));
    setup.start_as(setup.program().arg("serve"))
}

#[test]
fn it_serves_both_loopbacks_on_7439() {
    let sandbox = Sandbox::enter();
    let daemon = serve(&sandbox);
    eventually("both are announced", || daemon.addresses().len() == 2);

    for address in ["127.0.0.1:7439", "[::1]:7439"] {
        Call::new(address.parse().unwrap(), "/v2/").get().assert_status(200);
    }
    eventually("the cache directory is made", || Path::new("/var/lib/nearpull/format").exists());
}

#[test]
fn it_starts_without_ipv6() {
    let sandbox = Sandbox::enter();
    sandbox.disable_ipv6();

    let daemon = serve(&sandbox);

    Call::new(daemon.address(), "/v2/").get().assert_status(200);
    assert_eq!(daemon.addresses(), ["127.0.0.1:7439".parse().unwrap()]);
}
