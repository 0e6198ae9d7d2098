//! The agent prepares the proxy's directories, and the proxy waits for that.

use std::net::TcpStream;

use nearpull_testkit::{KIB, Port, Process, eventually};

use crate::scene::*;

#[test]
fn the_daemon_listens_only_once_the_agent_has_copied_the_hosts_directory() {
    let (registry, blob) = registry_with_blob(KIB);
    let port = Port::reserve();
    let setup = nearpull(&registry)
        .listen(&[port.address()])
        .set("listen", [port.address().to_string()])
        .set("runtime.host_root", "node")
        .set("runtime.hosts_dir", "/certs.d")
        .set("runtime.export_dir", "export");
    setup.write("node/certs.d/r.example/hosts.toml", "server = \"https://r.example\"\n");
    let prepared = setup.dir().join("export/.prepared");

    let mut serve = Process::spawn(setup.command().arg("--wait-for").arg(&prepared));
    // A proxy that was started later is serving, so this one has had its time.
    let other = nearpull(&registry).start();
    app(&other).blob(&blob).open().verify(&blob).unwrap();
    assert!(serve.is_running() && TcpStream::connect(port.address()).is_err());

    let mut agent = setup.program();
    agent.arg("agent").arg("--config").arg(setup.config_file()).arg("--cache-dir").arg(setup.cache_dir());
    agent
        .arg(format!("--prepare-for={}", rustix::process::geteuid().as_raw()))
        .arg("--prepared")
        .arg(&prepared);
    std::fs::create_dir_all(setup.cache_dir()).unwrap();
    let _agent = Process::spawn(&mut agent);
    eventually("the proxy listens", || TcpStream::connect(port.address()).is_ok());
    assert!(setup.dir().join("export/r.example/hosts.toml").exists());
}
