//! containerd 2 with no `config_path`, whose default is a colon list that it takes as one directory's name.

use std::fs;

use nearpull_testkit::{
    Blob, Compression, Finish, Image, KIB, Layer, Registry, TarEntry,
    real::{CriNode, Sandbox, run},
    tar,
};

use crate::{APP, IMAGE, NEWEST, nearpull};

#[test]
fn an_install_takes_effect_with_no_edit_and_no_restart() {
    let sandbox = Sandbox::enter();
    run("mount -t tmpfs tmpfs /etc/containerd");
    let (registry, node) = (Registry::start(), CriNode::start_stock(&sandbox, NEWEST));
    let layer =
        Layer::new(tar(&[TarEntry::file("file", Blob::generate(256 * KIB).bytes())]), Compression::Gzip);
    registry.push(APP, "v1", &Image::of_layers(&[layer], &[]));
    // The name has no address here, so only a mirror can serve it.
    assert!(node.pull(IMAGE).is_err());

    let setup = node
        .with_unpacking(nearpull(&registry.url()))
        .listen(&["127.0.0.1:7439"])
        .set("runtime.kind", "containerd");
    let setup =
        setup.set("unpack.min_free", "1MiB").env("PATH", NEWEST.program("containerd").parent().unwrap());
    let (_daemon, mut agent) = (setup.start(), setup.start_agent());
    agent.wait_for_log("ready to unpack");
    nearpull_testkit::eventually("the pull finds the mirror", || node.pull(IMAGE).is_ok());

    agent.wait_for_log("unpacked an image");
    assert!(agent.stop().success());
    let mut uninstall = setup.program();
    uninstall.args(["uninstall", "--cache-dir"]).arg(setup.cache_dir());
    assert!(uninstall.arg("--config").arg(setup.config_file()).finish().status.success());
    assert!(!fs::exists("/etc/containerd/certs.d:/etc/docker/certs.d/_default/hosts.toml").unwrap());
}
