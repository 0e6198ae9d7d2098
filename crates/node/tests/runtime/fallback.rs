//! An entry for nearpull must not change where containerd goes without it.

use nearpull_node::{Finding, Version};

use crate::{MIRROR, Node, config_with_path, strings};

const K3S: &str = "/var/lib/rancher/k3s/agent/etc/containerd";
const FILE: &str = "/certs.d/r.example/hosts.toml";
const PEM: &str = "-----BEGIN CERTIFICATE-----\n";
const STALE: &str = "server = \"https://old.example\"\n";
/// The lines that version 0.1.0 wrote, after its first comment.
const OLD_BLOCK: &str = "\n[host.\"http://127.0.0.1:7439\"] # nearpull\n  capabilities = [\"pull\", \"resolve\"]\n# END nearpull\n";

fn node_with(version: Option<Version>, text: &str) -> Node {
    let mut node = Node::containerd(&[(FILE, text), ("/certs.d/r.example/ca.crt", PEM)]);
    node.settings.containerd_version = version;
    node
}

#[test]
fn a_server_key_is_added_only_where_the_file_listed_no_host() {
    for (text, server) in [
        ("ca = 'ca.crt'\n", Some("")),
        ("skip_verify = true\n[host]\n", Some("")),
        ("server = 'https://r.example'\n", Some("https://r.example")),
        ("[host]\n[host.'https://m.example']\n", None),
    ] {
        let node = node_with(None, text);
        assert_eq!(node.install().findings, []);

        assert_eq!(node.hosts("/certs.d/r.example")[0], MIRROR);
        assert_eq!(node.toml(FILE).get("server").and_then(|it| it.as_str()), server, "{text}");
        node.uninstall();
        assert_eq!(node.read(FILE), text);
    }
}

#[test]
fn a_server_that_the_operator_adds_later_takes_the_place_of_ours() {
    let node = node_with(None, "[host]\n");
    node.install();
    node.write(FILE, &(STALE.to_owned() + &node.read(FILE)));

    node.install();

    assert_eq!(strings(&node.toml(FILE)["server"]), ["https://old.example"]);
}

#[test]
fn a_file_that_containerd_ignores_stays_ignored() {
    for (version, text) in [
        (Some(Version(1, 7)), STALE),
        (None, STALE),
        (Some(Version(1, 6)), "ca = 'deleted.crt'\n"),
        (Some(Version(1, 7)), "capabilities = ['push']\n"),
        (Some(Version(2, 1)), "\u{feff}[host.m]\n"),
        (Some(Version(2, 1)), "[host.m]\ncapabilities = ['pull', 'referrers']\n"),
    ] {
        let node = node_with(version, text);
        assert!(matches!(node.install().findings[..], [Finding::IgnoredHostsFile { .. }]), "{text}");
        assert_eq!(node.read(FILE), text);
    }

    let node = node_with(Some(Version(2, 0)), STALE);
    assert_eq!(node.install().findings, []);
    assert!(node.read(FILE).contains(MIRROR) && !node.toml(FILE).contains_key("ca"));
}

#[test]
fn the_files_of_the_first_release_are_repaired() {
    let block = format!("# BEGIN nearpull: uninstall removes this block{OLD_BLOCK}");
    let node = node_with(Some(Version(1, 7)), &format!("{STALE}{block}"));
    let (default, other) = ("/certs.d/_default/hosts.toml", "/certs.d/ca.example/hosts.toml");
    node.write(
        default,
        &format!("# BEGIN nearpull: uninstall removes this folder, unless you add to it{OLD_BLOCK}"),
    );
    node.write(other, &format!("ca = '../r.example/ca.crt'\n{block}"));

    node.install();

    assert_eq!(node.read(FILE), STALE);
    for path in [default, other] {
        assert_eq!(strings(&node.toml(path)["server"]), [""]);
    }
    node.uninstall();
    assert!(!node.path("/certs.d/_default").exists());
}

#[test]
fn the_daemons_copy_says_where_k3s_has_no_fallback_and_what_could_not_be_read() {
    let path = |name: &str| format!("{K3S}/certs.d/{name}/hosts.toml");
    let mut node = Node::with(&[
        (&format!("{K3S}/config.toml"), &config_with_path(&format!("{K3S}/certs.d"))),
        (&path("closed.example"), "[host]\n[host.'https://m.example']\n"),
        (&path("open.example"), "server = ''\n[host]\n[host.'https://m.example']\n"),
        (&path("broken.example"), "server = 'secret"),
    ]);
    node.settings.export_dir = Some(node.path("/export"));
    node.install();

    assert_eq!(strings(&node.toml("/export/closed.example/hosts.toml")["capabilities"]), ["push"]);
    assert!(!node.toml("/export/open.example/hosts.toml").contains_key("capabilities"));
    let broken = node.read("/export/broken.example/hosts.toml");
    assert!(broken.starts_with("nearpull_unreadable = ") && !broken.contains("secret"), "{broken}");
}
