use std::{os::unix::process::ExitStatusExt, process::Command};

use nearpull_node::Finding;
use tokio::signal::unix::{SignalKind, signal};
use toml_edit::Table;

use crate::{Node, registries};

const MAIN: &str = "/etc/containers/registries.conf";
const POLICY: &str = "/etc/containers/policy.json";
const DROP_IN: &str = "/etc/containers/registries.conf.d/zz-nearpull.conf";

fn node(listed: &[&str], files: &[(&str, &str)]) -> Node {
    let mut node = Node::with(files);
    node.write("/etc/containers/registries.conf.d/000-shortnames.conf", "[aliases]\n");
    node.settings.registries = registries(listed);
    node
}

fn tables(node: &Node) -> Vec<Table> {
    node.toml(DROP_IN)["registry"].as_array_of_tables().unwrap().iter().cloned().collect()
}

/// Each table as `location: mirror mirror ...`.
fn routes(node: &Node) -> Vec<String> {
    let location = |table: &Table| table["location"].as_str().unwrap().to_owned();
    let route = |table: &Table| {
        let mirrors = table.get("mirror").and_then(|list| list.as_array_of_tables()).into_iter().flatten();
        mirrors.fold(location(table) + ":", |text, mirror| format!("{text} {}", location(mirror)))
    };
    tables(node).iter().map(route).collect()
}

#[test]
fn nearpull_goes_before_each_host_that_it_stands_for_and_uninstall_leaves_no_trace() {
    let main = "[[registry]]\nlocation = 'docker.io'\n[[registry.mirror]]\nlocation = 'old.example'\n\
                [[registry]]\nprefix = 'quay.io/team'\nlocation = 'moved.example:5000/team'\ninsecure = true\n";
    let site = "\u{feff}[[registry]]\r\nlocation = 'docker.io' # Hub\r\nmirror-by-digest-only = true\r\n\
                mirror = [{ location = 'site.example' }]\r\n";
    let node = node(
        &["docker.io", "quay.io"],
        &[(MAIN, main), ("/etc/containers/registries.conf.d/50-site.conf", site)],
    );
    let before = node.snapshot();

    assert_eq!(node.install().findings, []);

    assert_eq!(
        routes(&node),
        [
            "docker.io: 127.0.0.1:7439/site.example site.example 127.0.0.1:7439/docker.io",
            "quay.io: 127.0.0.1:7439/quay.io",
            "moved.example:5000/team: 127.0.0.1:7439/moved.example-5000/team",
        ]
    );
    assert_eq!(tables(&node)[0]["mirror-by-digest-only"].as_bool(), Some(true));
    assert_eq!(tables(&node)[2]["insecure"].as_bool(), Some(true));
    node.uninstall();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn what_is_blocked_stays_blocked() {
    for main in [
        "[[registry]]\nlocation = 'a.example.com'\nblocked = true\n",
        "[[registry]]\nprefix = '*.example.com'\nblocked = true\n",
        "[registries.block]\nregistries = ['a.example.com']\n",
    ] {
        let node = node(&["a.example.com", "quay.io"], &[(MAIN, main)]);
        node.install();
        assert_eq!(routes(&node), ["quay.io: 127.0.0.1:7439/quay.io"], "{main}");
    }
}

#[test]
fn a_direct_registry_is_left_out_even_where_a_prefix_would_capture_it() {
    let mut node = node(&["quay.io", "r.example"], &[]);
    node.settings.direct = registries(&["quay.io", "r.example:5000"]);
    node.install();

    assert_eq!(routes(&node), ["r.example: 127.0.0.1:7439/r.example", "r.example:5000:"]);
}

#[test]
fn registries_whose_images_must_be_signed_are_left_out_with_a_warning() {
    let policy = r#"{"default": [{"type": "signedBy"}], "transports": {"docker": {
        "docker.io": [{"type": "insecureAcceptAnything"}],
        "*.io": [{"type": "insecureAcceptAnything"}],
        "quay.io/team": [{"type": "sigstoreSigned"}]}}}"#;
    let node = node(&["docker.io", "ghcr.io", "quay.io", "r.example"], &[(POLICY, policy)]);

    let reasons = ["registries.d does not have them looked up in the registry", "they are not sigstore's"];
    let left_out = registries(&["quay.io", "r.example"]).into_iter().zip(reasons);
    let expected = left_out.map(|(registry, reason)| Finding::SignaturePolicy {
        registry,
        policy: POLICY.into(),
        reason,
    });
    assert_eq!(node.install().findings, Vec::from_iter(expected));
    assert_eq!(routes(&node), ["docker.io: 127.0.0.1:7439/docker.io", "ghcr.io: 127.0.0.1:7439/ghcr.io"]);
}

#[test]
fn sigstore_signatures_are_looked_up_under_the_mirrors_name_only_where_that_is_the_same() {
    const OURS: &str = "/etc/containers/registries.d/zz-nearpull.yaml";
    let policy = (POLICY, r#"{"default": [{"type": "sigstoreSigned", "keyPath": "/key"}]}"#);
    let theirs = "\u{feff}default-docker:\r\n  lookaside-staging: file:///staging\r\ndocker:\r\n  '*.io': {use-sigstore-attachments: true}\r\n  \
        quay.io/plain: {use-sigstore-attachments: false}\r\n  ghcr.io/apart: {lookaside: 'https://example.test'}\r\n";
    let mirrored = (MAIN, "[[registry]]\nlocation = 'docker.io'\nmirror = [{location = 'mirror.test'}]\n");
    let files = [
        policy,
        mirrored,
        ("/etc/containers/registries.d/a.yaml", theirs),
        ("/etc/containers/registries.d/b.yaml", "# Nothing.\n"),
    ];
    let node = node(&["docker.io", "ghcr.io", "quay.io", "other.test"], &files);
    let before = node.snapshot();

    assert_eq!(node.install().findings.len(), 3);

    assert_eq!(routes(&node), ["quay.io: 127.0.0.1:7439/quay.io"]);
    let uses = |uses: bool| serde_json::json!({ "use-sigstore-attachments": uses });
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(node.read(OURS).split_once('\n').unwrap().1).unwrap()["docker"],
        serde_json::json!({ "127.0.0.1:7439/quay.io": uses(true), "127.0.0.1:7439/quay.io/plain": uses(false) })
    );
    node.uninstall();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn nothing_is_written_while_a_file_of_the_operators_does_not_parse() {
    for path in [MAIN, POLICY] {
        let node = node(&["docker.io"], &[(path, "[[")]);

        let report = node.install();

        assert!(report.findings[0].to_string().starts_with(path));
        assert_eq!(report.changes, []);
    }
}

#[test]
fn a_drop_in_that_sorts_after_ours_is_named() {
    let path = "/etc/containers/registries.conf.d/zzz.conf";
    let node = node(&["docker.io"], &[(path, "[[registry]]\nlocation = 'docker.io'\n")]);

    assert_eq!(
        node.install().findings,
        [Finding::LaterDropIn { path: path.into(), prefix: "docker.io".into() }]
    );
}

/// A connection that CRI-O has accepted.
const SERVING: &str = "0000: 00000003 00000000 00000000 0001 03 4711 /var/run/crio/crio.sock\n";

#[tokio::test]
async fn a_change_tells_crio_to_reload_and_no_other_process() {
    // Under `nohup`, children would inherit an ignored SIGHUP. A handled one they do not inherit.
    let _handled = signal(SignalKind::hangup()).unwrap();
    let node = node(&["docker.io"], &[]);
    let [mut crio, mut other] = ["crio\n", "crio-wipe\n"].map(|name| {
        let process = Command::new("sleep").arg("60").spawn().unwrap();
        node.write(&format!("/proc/{}/comm", process.id()), name);
        node.write(&format!("/proc/{}/net/unix", process.id()), SERVING);
        process
    });

    node.install();

    other.kill().unwrap();
    assert_eq!(other.wait().unwrap().signal(), Some(9));
    assert_eq!(crio.wait().unwrap().signal(), Some(1));
}

#[tokio::test]
async fn a_reload_that_is_outstanding_is_reported_and_sent_by_the_next_run() {
    let _handled = signal(SignalKind::hangup()).unwrap();
    let node = node(&["docker.io"], &[]);
    node.install();
    let mut crio = Command::new("sleep").arg("60").spawn().unwrap();
    node.write(&format!("/proc/{}/comm", crio.id()), "crio\n");
    node.write(&format!("/proc/{}/net/unix", crio.id()), SERVING);
    // What a run leaves when its signal is denied.
    node.write("/etc/containers/registries.conf.d/.nearpull-reload", &format!("{}\n", crio.id()));
    assert!(matches!(node.inspect().findings[..], [Finding::NotReloaded { .. }]));

    assert_eq!(node.install().findings, []);

    assert_eq!(crio.wait().unwrap().signal(), Some(1));
    assert_eq!(node.inspect().findings, []);
}

#[test]
fn a_host_that_no_path_can_name_is_not_sent_through_nearpull() {
    let main = "[[registry]]\nlocation = 'docker.io'\n[[registry.mirror]]\nlocation = 'mirror:5000'\n";
    let node = node(&["docker.io"], &[(MAIN, main)]);
    node.install();

    assert_eq!(routes(&node), ["docker.io: mirror:5000 127.0.0.1:7439/docker.io"]);
}

#[test]
fn the_mirror_is_verified_by_a_certificate_for_its_address_alone() {
    let node = node(&["docker.io"], &[]);

    node.install();

    assert_eq!(node.read("/etc/containers/certs.d/127.0.0.1:7439/nearpull.crt"), crate::CERTIFICATE);
    assert!(!node.read("/etc/containers/registries.conf.d/zz-nearpull.conf").contains("insecure"));
}
