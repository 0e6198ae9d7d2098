//! `nearpull install` and `uninstall` as commands. What they write is tested in `crates/node`.
#![cfg(test)]

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    process::Output,
};

use nearpull_testkit::{Finish, Port, Setup};

const HOSTS: &str = "node/etc/containerd/certs.d/r.example/hosts.toml";
const ORIGINAL: &str = "server = \"https://r.example\"\n";

/// A node in a directory, whose containerd does not load its hosts directory.
fn node() -> Setup {
    let setup = Setup::new(env!("CARGO_BIN_EXE_nearpull")).set("runtime.host_root", "node");
    setup.write("node/etc/containerd/config.toml", "version = 2\n");
    setup.write(HOSTS, ORIGINAL);
    setup
}

fn run(setup: &Setup, mirror: SocketAddr, args: &[&str]) -> Output {
    let mut command = setup.program();
    command.args(args).arg("--config").arg(setup.config_file()).arg("--cache-dir").arg(setup.cache_dir());
    command.env("NEARPULL_LISTEN", mirror.to_string()).finish()
}

fn hosts(setup: &Setup) -> String {
    fs::read_to_string(setup.dir().join(HOSTS)).unwrap()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[test]
fn a_dry_run_prints_the_diff_and_warns_of_config_that_cannot_take_effect() {
    let (setup, closed) = (node(), Port::reserve());

    let output = run(&setup, closed.address(), &["install", "--dry-run"]);

    assert!(output.status.success());
    assert!(
        text(&output.stdout).contains(&format!("\n+[host.\"{}\"]", closed.url().replace("http", "https")))
    );
    assert!(text(&output.stderr).contains("fix: set config_path = \"/etc/containerd/certs.d\" under"));
    assert_eq!(hosts(&setup), ORIGINAL);
}

#[test]
fn after_the_daemon_is_killed_uninstall_restores_the_files_and_empties_the_cache() {
    let setup = node();
    let mut daemon = setup.start();
    assert!(run(&setup, daemon.address(), &["install"]).status.success());
    daemon.kill();
    assert!(hosts(&setup).starts_with(ORIGINAL) && hosts(&setup).contains(&daemon.address().to_string()));

    assert!(run(&setup, daemon.address(), &["uninstall", "--purge"]).status.success());

    assert_eq!(hosts(&setup), ORIGINAL);
    assert_eq!(fs::read_dir(setup.cache_dir()).unwrap().count(), 0);
}

#[test]
fn a_silent_stranger_on_the_port_stops_the_install_and_the_daemon() {
    let (setup, stranger) = (node(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = stranger.local_addr().unwrap();

    let serve = setup.clone().listen(&[address]).command().finish();
    for output in [serve, run(&setup, address, &["install"])] {
        assert!(!output.status.success());
        assert!(text(&output.stderr).contains(&address.to_string()), "{}", text(&output.stderr));
    }
    assert_eq!(hosts(&setup), ORIGINAL);
}

#[test]
fn external_mode_prints_settings_and_writes_none() {
    let (setup, closed) = (node().set("runtime.kind", "external"), Port::reserve());

    let refused = run(&setup, closed.address(), &["install"]);
    let printed =
        run(&setup, closed.address(), &["install", "--print=k3s", "--keep-mirror=quay.io=https://m"]);

    assert!(!refused.status.success() && text(&refused.stderr).contains("--print PLATFORM"));
    assert!(
        text(&printed.stdout)
            .contains(&format!("\"quay.io\":\n    endpoint: [\"{}\", \"https://m\"]", closed.url()))
    );
    assert_eq!(hosts(&setup), ORIGINAL);
}
