use std::fs;

use crate::{Node, strings};

#[test]
fn the_daemons_copy_holds_its_certificates_and_follows_the_original() {
    let hosts = "ca = '/pki/ca.crt'\n[host.'https://m.example']\nclient = [['me.cert', 'missing.key']]\n";
    let mut node = Node::containerd(&[
        ("/certs.d/a.example/hosts.toml", hosts),
        ("/certs.d/a.example/me.cert", "client"),
        ("/certs.d/b.example/ca.crt", "b's authority"),
        ("/pki/ca.crt", "a's authority"),
    ]);
    node.settings.export_dir = Some(node.path("/export"));
    let authority = |node: &Node, registry: &str| {
        let name = strings(&node.toml(&format!("/export/{registry}/hosts.toml"))["ca"]).concat();
        node.read(&format!("/export/{registry}/{name}"))
    };
    node.install();

    assert_eq!(node.hosts("/export/a.example"), ["https://m.example"]);
    assert_eq!(authority(&node, "a.example"), "a's authority");
    assert_eq!(authority(&node, "b.example"), "b's authority");
    let client = strings(&node.toml("/export/a.example/hosts.toml")["host"]["https://m.example"]["client"]);
    assert_eq!(node.read(&format!("/export/a.example/{}", client[0])), "client");
    assert_eq!(client[1], "/certs.d/a.example/missing.key");

    node.write("/pki/ca.crt", "rotated");
    fs::remove_dir_all(node.path("/certs.d/b.example")).unwrap();
    node.install();

    assert_eq!(authority(&node, "a.example"), "rotated");
    assert_eq!(fs::read_dir(node.path("/export")).unwrap().count(), 1);
}

#[test]
fn the_daemon_is_told_of_headers_that_containerd_sends_to_every_registry() {
    let mut node = Node::containerd(&[("/certs.d/a.example/ca.crt", "pem")]);
    let config = crate::config_with_path("/certs.d") + "headers.x-tenant = ['secret']\n";
    node.write(crate::CONTAINERD_CONFIG, &config);
    node.settings.export_dir = Some(node.path("/export"));
    node.install();

    for copy in ["/export/_default/hosts.toml", "/export/a.example/hosts.toml"] {
        assert!(
            node.toml(copy).contains_key("nearpull_runtime_headers") && !node.read(copy).contains("secret")
        );
    }
}

#[test]
fn a_platforms_own_hosts_directory_is_copied_only_if_it_is_named() {
    let mut node = Node::containerd(&[("/certs.d/a.example/hosts.toml", "[host.'https://m.example']\n")]);
    node.settings.runtime = nearpull_node::Runtime::External;
    node.settings.export_dir = Some(node.path("/export"));
    node.settings.hosts_dir = Some("/certs.d".into());

    assert_eq!(node.install().changes, []);

    assert_eq!(node.hosts("/export/a.example"), ["https://m.example"]);
}
