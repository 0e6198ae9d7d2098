use nearpull_node::{Finding, Version};

use crate::{CONTAINERD_CONFIG, MIRROR, Node, config_with_path};

const EKS: &str = r#"version = 3
[plugins.'io.containerd.cri.v1.images']
discard_unpacked_layers = true
[plugins.'io.containerd.cri.v1.images'.registry]
config_path = "/etc/containerd/certs.d:/etc/docker/certs.d"
"#;

fn findings(version: Version, config: &str) -> Vec<Finding> {
    let mut node = Node::with(&[(CONTAINERD_CONFIG, config)]);
    node.settings.containerd_version = Some(version);
    node.install().findings
}

fn only_fix(version: Version, config: &str) -> String {
    let [finding] = &findings(version, config)[..] else { panic!("one finding for {config}") };
    assert!(finding.is_blocking());
    finding.fix()
}

#[test]
fn a_missing_config_path_comes_with_the_line_to_add() {
    assert_eq!(
        only_fix(Version(1, 7), "version = 2\n"),
        "set config_path = \"/etc/containerd/certs.d\" under [plugins.\"io.containerd.grpc.v1.cri\".registry] \
         in /etc/containerd/config.toml, and restart containerd"
    );
    assert!(
        only_fix(Version(2, 0), "version = 3\n")
            .contains("[plugins.\"io.containerd.cri.v1.images\".registry]")
    );
}

#[test]
fn a_colon_list_needs_no_edit_and_stays_right_should_containerd_split_it() {
    const LISTED: &str = "/etc/containerd/certs.d";
    const UNSPLIT: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
    let (transfer, theirs) = (EKS.replace("= true", "= false"), "[host.'https://mirror.test']\n");
    for (version, config, has_settings, written, obeyed) in [
        (Version(2, 1), EKS, true, [true, false], LISTED),
        (Version(2, 0), &transfer, true, [true, false], LISTED),
        (Version(2, 1), &transfer, false, [true, true], UNSPLIT),
        (Version(2, 2), "version = 3\n", false, [true, true], UNSPLIT),
        (Version(2, 4), "version = 3\n", true, [false, true], UNSPLIT),
        (Version(2, 5), "version = 3\n", false, [true, true], LISTED),
        (Version(2, 5), "version = 3\n", true, [true, false], LISTED),
    ] {
        let mut node = Node::with(&[(CONTAINERD_CONFIG, config)]);
        node.settings.containerd_version = Some(version);
        if has_settings {
            node.write(&format!("{LISTED}/docker.io/hosts.toml"), theirs);
        }
        let (before, case) = (node.snapshot(), format!("{version:?} {has_settings}"));

        match (&node.install().findings[..], written) {
            ([Finding::UnreadSettings { .. }], [false, true]) | ([], [true, _]) => {}
            ([Finding::ColonList { .. }], [true, false]) if version == Version(2, 5) => {}
            (findings, _) => panic!("{case}: {findings:?}"),
        }

        assert_eq!(
            [LISTED, UNSPLIT].map(|dir| node.path(dir).join("_default/hosts.toml").exists()),
            written,
            "{case}"
        );
        assert_eq!(nearpull_node::hosts_dirs(&node.settings)[0], node.path(obeyed), "{case}");
        node.uninstall();
        assert_eq!(node.snapshot(), before, "{case}");
    }
}

#[test]
fn containerd_2_3_refuses_an_import_of_a_higher_version() {
    let main = format!("imports = ['more.toml']\n{}", config_with_path("/certs.d"));
    let mut node = Node::with(&[(CONTAINERD_CONFIG, &main), ("/etc/containerd/more.toml", "version = 3\n")]);
    for (version, is_refused) in [(Version(2, 2), false), (Version(2, 3), true)] {
        node.settings.containerd_version = Some(version);
        assert_eq!(matches!(node.inspect().findings[..], [Finding::RejectedConfig { .. }]), is_refused);
    }
}

#[test]
fn legacy_mirrors_must_move_first() {
    let config = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".registry.mirrors.\"docker.io\"]\n\
                  endpoint = [\"https://mirror.gcr.io\"]\n";
    assert!(only_fix(Version(1, 7), config).starts_with("move each mirror to /etc/containerd/certs.d/"));
}

#[test]
fn the_empty_tables_of_a_default_config_are_no_mirrors() {
    let config = config_with_path("/certs.d") + "[plugins.\"io.containerd.grpc.v1.cri\".registry.mirrors]\n";
    assert_eq!(findings(Version(1, 6), &config), []);
}

#[test]
fn a_hosts_directory_that_containerd_does_not_read_is_named() {
    let mut node = Node::containerd(&[]);
    node.settings.hosts_dir = Some("/elsewhere".into());

    assert!(node.install().findings[0].fix().starts_with("pass --hosts-dir /certs.d,"));
}

#[test]
fn a_lazy_snapshotter_is_reported_but_blocks_nothing() {
    let config = EKS.replace("discard", "snapshotter = 'soci'\ndiscard");
    let [finding @ Finding::LazySnapshotter { .. }] = &findings(Version(2, 1), &config)[..] else {
        panic!("one finding")
    };
    assert!(!finding.is_blocking() && finding.fix().contains("http://127.0.0.1:7439/v2/REGISTRY"));
}

#[test]
fn imports_are_followed_even_in_a_circle() {
    let part = format!("imports = ['../config.toml']\n{}", config_with_path("/imported"));
    let node = Node::with(&[
        (CONTAINERD_CONFIG, "\u{feff}version = 2\r\nimports = ['conf.d/*.toml']\r\n"),
        ("/etc/containerd/conf.d/10-registry.toml", &part),
        ("/etc/containerd/conf.d/20-registry.toml.bak", "not TOML"),
    ]);

    assert_eq!(node.install().findings, []);
    assert_eq!(node.hosts("/imported/_default"), [MIRROR]);
}

#[test]
fn versions_are_read_from_a_node_or_from_the_program() {
    assert_eq!("containerd://2.1.9-k3s1".parse(), Ok(Version(2, 1)));
    assert_eq!("containerd github.com/containerd/containerd/v2 v2.0.5 fb4c30d".parse(), Ok(Version(2, 0)));
    assert_eq!("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20".parse(), Ok(Version(1, 6)));
    assert!("cri-o://1.35.0".parse::<Version>().is_err());
}

#[test]
fn a_table_that_containerd_ignores_is_not_taken_at_its_word() {
    let unversioned = config_with_path("/etc/containerd/certs.d").replace("version = 2\n", "");
    for version in [Version(1, 6), Version(1, 7), Version(2, 1)] {
        assert!(matches!(findings(version, &unversioned)[..], [Finding::IgnoredConfigPath { .. }]));
        assert!(only_fix(version, &unversioned).starts_with("make `version = 2` the first line"));
    }
    let new_table =
        "version = 2\n[plugins.'io.containerd.cri.v1.images'.registry]\nconfig_path = '/certs.d'\n";
    assert_eq!(findings(Version(2, 1), new_table), []);
    assert!(matches!(findings(Version(1, 7), new_table)[..], [Finding::IgnoredConfigPath { .. }]));
}

#[test]
fn dockers_containerd_is_no_runtime_until_cri_is_enabled() {
    let fix = only_fix(Version(1, 7), "disabled_plugins = [\"cri\"]\n");
    assert!(fix.contains("out of disabled_plugins") && fix.contains("`version = 2`"), "{fix}");
}

#[test]
fn logins_that_only_containerd_holds_are_named_without_their_secrets() {
    let config = config_with_path("/certs.d")
        + "configs.'m.example'.auth = { username = 'me', password = 'secret' }\nauths.'https://r.example'.auth = 'secret'\n";
    let [finding] = &findings(Version(1, 7), &config)[..] else { panic!("one finding") };

    assert!(finding.to_string().contains("m.example, https://r.example") && !finding.is_blocking());
    assert!(!format!("{finding:?}").contains("secret"));
}

#[test]
fn microk8s_is_found_through_its_revision() {
    let config = config_with_path("/var/snap/microk8s/8148/args/certs.d");
    let node = Node::with(&[
        ("/var/snap/microk8s/current/args/containerd.toml", &config),
        ("/etc/containers/x", ""),
    ]);

    let report = node.install();

    assert!(report.findings.is_empty() && report.runtime.contains("MicroK8s"), "{report:?}");
    assert_eq!(node.hosts("/var/snap/microk8s/current/args/certs.d/_default"), [MIRROR]);
}

#[test]
fn the_settings_for_unpacking_are_read_only_where_the_configuration_is_in_sight() {
    let config = "version = 3\n[plugins]\n'io.containerd.service.v1.diff-service'.sync_fs = true\n\
                  'io.containerd.cri.v1.images'.runtime_platforms.kata.snapshotter = 'devmapper'\n";
    let mut node = Node::with(&[(CONTAINERD_CONFIG, config)]);
    let expected = nearpull_node::UnpackSettings {
        syncs: true,
        discards_layers: false,
        snapshotters: vec!["devmapper".into()],
    };
    assert_eq!(nearpull_node::unpack_settings(&node.settings), Some(expected));

    node.settings.mounted = vec!["/etc/containerd/certs.d".into()];
    assert_eq!(nearpull_node::unpack_settings(&node.settings), None);
}
