//! Under the files that `install` writes, containers/image gives the verdicts that it gives without nearpull.

use std::fs;

use nearpull_testkit::{
    Finish, Image,
    real::{Distribution, Puller, Sandbox, Skopeo, StorageNode, run},
};
use serde_json::json;

use super::{layer, name};
use crate::{APP, HOST, PULLERS, nearpull};

#[test]
fn a_signed_image_comes_through_nearpull_and_an_unsigned_one_is_refused() {
    let sandbox = Sandbox::enter();
    run("mount -t tmpfs tmpfs /etc/containers");
    fs::create_dir("/etc/containers/registries.d").unwrap();
    fs::write(
        "/etc/containers/registries.d/default.yaml",
        "default-docker: {use-sigstore-attachments: true}",
    )
    .unwrap();
    let (registry, skopeo) = (Distribution::start(&sandbox), Skopeo::recent(&sandbox));
    let setup = nearpull(&registry.url()).listen(&["127.0.0.1:7439"]).set("runtime.kind", "crio");
    let (key, passphrase) = (
        setup.dir().join("key").display().to_string(),
        setup.write("passphrase", "none").display().to_string(),
    );
    skopeo
        .run(&["generate-sigstore-key", "--output-prefix", &key, "--passphrase-file", &passphrase])
        .unwrap();
    let signing = [
        "--registries.d=/etc/containers/registries.d",
        "--sign-by-sigstore-private-key",
        &format!("{key}.private"),
        "--sign-passphrase-file",
        &passphrase,
        "--sign-identity",
        &name("signed"),
    ];
    for (tag, flags) in [("signed", &signing[..]), ("unsigned", &[])] {
        skopeo.push(&Image::of_layers(&[layer(tag)], &[]), &registry, &format!("{APP}:{tag}"), flags);
    }
    let policy =
        json!({ "default": [{ "type": "sigstoreSigned", "keyPath": format!("{key}.pub") }] }).to_string();
    fs::write("/etc/containers/policy.json", &policy).unwrap();
    let daemon = setup.start();
    // No process of the machine is looked at, so no CRI-O is signalled.
    run("mkdir -p /run/node/etc/containers");
    run("mount --bind /etc/containers /run/node/etc/containers");
    let setup = setup.set("runtime.host_root", "/run/node");
    let mut install = setup.program();
    install.args(["install", "--config"]).arg(setup.config_file()).arg("--cache-dir").arg(setup.cache_dir());
    assert_eq!(install.finish().status.code(), Some(0));

    // Debian's old skopeo is built without sigstore.
    for &puller in PULLERS.iter().filter(|it| **it != Puller::OldSkopeo) {
        let closed = "127.0.0.1:1".parse().unwrap();
        let node =
            StorageNode::start(&sandbox, puller, &std::env::temp_dir(), HOST, Some(daemon.address()), closed);
        node.write("policy.json", &policy);
        assert_eq!(node.pull(&name("signed")), Ok(()), "{puller:?}");
        assert!(node.pull(&name("unsigned")).unwrap_err().contains("signature was required"));
    }
}
