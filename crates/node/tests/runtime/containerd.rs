use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    thread,
};

use nearpull_node::{Error, Finding, Runtime};

use crate::{CONTAINERD_CONFIG, MIRROR, Node, config_with_path, registries, strings};

const HUB: &str = "/certs.d/docker.io/hosts.toml";
const SITE: &str = "https://mirror.example";
const HUB_HOSTS: &str = r#"# Managed by hand.
server = "https://registry-1.docker.io"

# The site's mirror.
[host."https://mirror.example"]
  capabilities = ["pull"]
  ca = "ca.crt"
"#;

#[test]
fn install_twice_then_uninstall_leaves_every_file_as_it_was() {
    let windows = format!("\u{feff}{}", HUB_HOSTS.trim_end().replace('\n', "\r\n"));
    let node = Node::containerd(&[
        (HUB, HUB_HOSTS),
        ("/certs.d/docker.io/ca.crt", "certificate"),
        ("/certs.d/docker.io/client.key", "key"),
        ("/certs.d/quay.io/hosts.toml", &windows),
        ("/certs.d/empty.example/hosts.toml", ""),
        ("/certs.d/README", "not a directory"),
    ]);
    fs::create_dir(node.path("/certs.d/bare.example")).unwrap();
    fs::set_permissions(node.path(HUB), Permissions::from_mode(0o600)).unwrap();
    let before = node.snapshot();

    assert_eq!(node.install().findings, []);

    for directory in ["docker.io", "quay.io"] {
        assert_eq!(node.hosts(&format!("/certs.d/{directory}")), [MIRROR, SITE]);
    }
    for directory in ["_default", "empty.example", "bare.example"] {
        assert_eq!(node.hosts(&format!("/certs.d/{directory}")), [MIRROR]);
    }
    assert_eq!(node.snapshot()[&node.path(HUB)].0 & 0o777, 0o600);
    node.uninstall();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn the_registry_stays_as_the_fallback() {
    let node = Node::containerd(&[(HUB, HUB_HOSTS)]);
    node.install();

    assert_eq!(strings(&node.toml(HUB)["server"]), ["https://registry-1.docker.io"]);
    let default = node.toml("/certs.d/_default/hosts.toml");
    assert_eq!(strings(&default["server"]), [""]);
    assert_eq!(strings(&default["host"][MIRROR]["capabilities"]), ["pull", "resolve"]);
}

#[test]
fn edits_made_since_the_install_are_kept() {
    let node = Node::containerd(&[(HUB, HUB_HOSTS)]);
    node.install();
    let added = "[host.\"https://new.example\"]\n";
    for path in [HUB, "/certs.d/_default/hosts.toml"] {
        node.write(path, &(node.read(path).replace("by hand", "by Ansible") + added));
    }

    node.uninstall();

    assert_eq!(node.read(HUB), HUB_HOSTS.replace("by hand", "by Ansible") + added);
    assert_eq!(node.read("/certs.d/_default/hosts.toml"), added);
}

#[test]
fn a_certificate_put_in_our_directory_outlives_the_uninstall() {
    let node = Node::containerd(&[]);
    node.install();
    node.write("/certs.d/_default/ca.crt", "certificate");

    node.uninstall();

    assert_eq!(node.read("/certs.d/_default/ca.crt"), "certificate");
    assert!(!node.path("/certs.d/_default/hosts.toml").exists());
}

#[test]
fn docker_style_certificates_stay_in_use() {
    let files =
        ["ca.crt", "a \"b\".crt", "me.cert", "me.key"].map(|name| format!("/certs.d/r.example/{name}"));
    let node = Node::containerd(&files.each_ref().map(|path| (path.as_str(), "pem")));
    node.install();

    let file = node.toml("/certs.d/r.example/hosts.toml");
    assert_eq!(strings(&file["ca"]), ["a \"b\".crt", "ca.crt"]);
    assert_eq!(strings(&file["client"]), ["me.cert", "me.key"]);
}

#[test]
fn a_file_that_cannot_be_edited_safely_is_left_alone_and_named() {
    for text in
        ["server = \"secret\n", "host = { \"https://a\" = {} }\n", "[host]\n\"https://a\".ca = \"x\"\n"]
    {
        let node = Node::containerd(&[(HUB, text)]);

        let [finding] = &node.install().findings[..] else { panic!("one finding for {text}") };

        assert!(finding.to_string().starts_with(&format!("{HUB} is left alone: ")), "{finding}");
        assert!(!finding.to_string().contains("secret"));
        assert_eq!(node.read(HUB), text);
        assert_eq!(node.hosts("/certs.d/_default"), [MIRROR]);
    }
}

#[test]
fn a_new_directory_or_a_mirror_put_ahead_is_found_and_mended() {
    let node = Node::containerd(&[]);
    node.install();
    let default = "/certs.d/_default/hosts.toml";
    node.write(default, &format!("[host.\"http://127.0.0.1:30020\"]\n{}", node.read(default)));
    node.write(HUB, HUB_HOSTS);

    assert_eq!(
        node.inspect().findings,
        [
            Finding::ShadowingDirectory { directory: "/certs.d/docker.io".into() },
            Finding::MirrorAhead { path: default.into(), mirror: "http://127.0.0.1:30020".into() },
        ]
    );
    assert_eq!(node.install().findings, []);
    assert_eq!(node.hosts("/certs.d/_default"), [MIRROR, "http://127.0.0.1:30020"]);
}

#[test]
fn an_entry_that_the_operator_wrote_is_theirs() {
    let text = "[host.\"http://localhost:7439\"]\n";
    let node = Node::containerd(&[(HUB, text)]);

    for report in [node.install(), node.uninstall()] {
        assert_eq!(report.findings, [Finding::ForeignEntry { path: HUB.into() }]);
    }
    assert_eq!(node.read(HUB), text);
}

#[test]
fn a_new_port_replaces_the_old_one() {
    let mut node = Node::containerd(&[(HUB, HUB_HOSTS)]);
    node.install();
    node.settings.mirror = "[::1]:7000".parse().unwrap();
    node.install();

    assert_eq!(node.hosts("/certs.d/docker.io"), ["https://[::1]:7000", SITE]);
}

#[test]
fn direct_registries_keep_what_they_had_and_never_list_nearpull() {
    let mut node = Node::containerd(&[
        ("/certs.d/_default/hosts.toml", "[host.\"https://mirror.example\"]\nca = \"ca.crt\"\n"),
        ("/certs.d/r.example_5000_/hosts.toml", HUB_HOSTS),
    ]);
    let before = node.snapshot();
    node.install();
    let through_nearpull = node.snapshot();

    node.settings.direct = registries(&["r.example:5000", "quay.io"]);
    node.install();

    assert_eq!(node.read("/certs.d/r.example_5000_/hosts.toml"), HUB_HOSTS);
    assert_eq!(node.hosts("/certs.d/quay.io"), [SITE]);
    let copy = node.toml("/certs.d/quay.io/hosts.toml");
    assert_eq!(strings(&copy["host"][SITE]["ca"]), ["/certs.d/_default/ca.crt"]);

    let direct = std::mem::take(&mut node.settings.direct);
    node.install();
    assert_eq!(node.snapshot(), through_nearpull);
    node.settings.direct = direct;
    node.install();
    node.uninstall();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn a_direct_registry_with_no_settings_gets_a_directory_without_mirrors() {
    let mut node = Node::containerd(&[]);
    node.settings.direct = registries(&["quay.io"]);
    node.install();

    assert_eq!(node.hosts("/certs.d/quay.io"), [""; 0]);
}

#[test]
fn our_default_directory_hides_nothing_later_in_a_colon_list() {
    let node = Node::containerd(&[("/etc/docker/certs.d/r.example/ca.crt", "pem")]);
    node.write(CONTAINERD_CONFIG, &config_with_path("/certs.d:/etc/docker/certs.d"));
    let before = node.snapshot();
    node.install();

    assert_eq!(node.hosts("/certs.d/r.example"), [MIRROR]);
    let copy = node.toml("/certs.d/r.example/hosts.toml");
    assert_eq!(strings(&copy["ca"]), ["/etc/docker/certs.d/r.example/ca.crt"]);
    node.uninstall();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn links_are_followed_within_the_node_and_stay_links() {
    let node = Node::containerd(&[("/srv/hub.toml", HUB_HOSTS)]);
    fs::create_dir(node.path("/certs.d/docker.io")).unwrap();
    symlink("/srv/hub.toml", node.path(HUB)).unwrap();
    symlink("docker.io", node.path("/certs.d/registry-1.docker.io")).unwrap();
    let before = node.snapshot();

    assert_eq!(node.install().changes.len(), 2);

    assert!(node.read("/srv/hub.toml").contains(MIRROR));
    node.uninstall();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn inspecting_shows_the_diff_and_writes_nothing() {
    let node = Node::containerd(&[(HUB, HUB_HOSTS)]);
    let before = node.snapshot();

    let diff = node.inspect().changes[0].diff();

    assert!(diff.starts_with(&format!("--- {HUB}\n+++ {HUB}\n")), "{diff}");
    assert!(diff.contains("\n+[host.\"https://127.0.0.1:7439\"]"), "{diff}");
    assert_eq!(node.snapshot(), before);
}

#[test]
fn installs_at_once_agree() {
    let node = Node::containerd(&[(HUB, HUB_HOSTS)]);
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| node.install())));

    assert_eq!(node.hosts("/certs.d/docker.io"), [MIRROR, SITE]);
    assert_eq!(node.hosts("/certs.d/_default"), [MIRROR]);
}

#[test]
fn each_distributions_hosts_directory_is_found() {
    let k3s = "/var/lib/rancher/k3s/agent/etc/containerd";
    let rke2 = "/var/lib/rancher/rke2/agent/etc/containerd";
    let microk8s = "/var/snap/microk8s/current/args";
    for (config, hosts_dir) in [
        (CONTAINERD_CONFIG.into(), "/etc/containerd/certs.d".into()),
        (format!("{k3s}/config.toml"), format!("{k3s}/certs.d")),
        (format!("{rke2}/config.toml"), format!("{rke2}/certs.d")),
        (format!("{microk8s}/containerd.toml"), format!("{microk8s}/certs.d")),
        ("/etc/k0s/containerd.toml".into(), "/etc/containerd/certs.d".into()),
        ("/etc/cri/containerd.toml".into(), "/etc/cri/conf.d/hosts".into()),
    ] {
        let node = Node::with(&[(CONTAINERD_CONFIG, ""), (&config, "version = 2\n")]);
        node.install();
        assert_eq!(node.hosts(&format!("{hosts_dir}/_default")), [MIRROR]);
    }
}

#[test]
fn a_machine_without_a_runtime_is_an_error_and_external_touches_nothing() {
    let mut node = Node::with(&[]);
    assert!(matches!(nearpull_node::ensure(&node.settings), Err(Error::NoRuntime)));

    node.settings.runtime = Runtime::External;
    node.settings.export_dir = Some(node.path("/export"));
    node.install();
    assert!(node.snapshot().is_empty());
}

#[test]
fn uninstall_removes_the_directories_that_install_made_unless_they_have_been_used() {
    let containerd = Node::with(&[(CONTAINERD_CONFIG, &config_with_path("/etc/new/certs.d"))]);
    let crio = Node::with(&[("/etc/crio/crio.conf", "")]);
    for node in [&containerd, &crio] {
        let before = node.snapshot();
        node.install();
        node.uninstall();
        assert_eq!(node.snapshot(), before);
    }

    containerd.install();
    containerd.write("/etc/new/notes", "mine");
    containerd.uninstall();
    assert_eq!(fs::read_dir(containerd.path("/etc/new")).unwrap().count(), 1);
}

#[test]
fn what_is_not_mounted_is_named_and_never_taken_for_absent() {
    let mut node =
        Node::containerd(&[("/certs.d/r.example/hosts.toml", "[host.'m.example']\nca = '/pki/ca.crt'\n")]);
    node.write(CONTAINERD_CONFIG, &config_with_path("/certs.d:/later"));
    node.settings.mounted = vec!["/etc/containerd".into(), "/certs.d".into()];

    let unmounted = ["/pki/ca.crt", "/later/_default"].map(|path| Finding::NotMounted { path: path.into() });
    assert_eq!(node.install().findings, unmounted);
    assert!(!node.path("/certs.d/_default").exists(), "it would hide whatever /later holds");
}
