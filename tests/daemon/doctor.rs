//! `doctor`, on nodes that are directories.

use std::net::{SocketAddr, TcpListener};

use nearpull_testkit::{
    Authority, Daemon, Fault, Finish, KIB, Port, Process, Proxy, Registry, Setup, When, eventually,
};
use serde_json::Value;

use crate::{
    commands::{command, json, started},
    scene::*,
};

const IMAGE: &str = "registry.test/team/app:v1";
const CONTAINERD: &str = "node/etc/containerd/config.toml";
const EKS: &str = "version = 3
[plugins.'io.containerd.cri.v1.images']
discard_unpacked_layers = true
[plugins.'io.containerd.cri.v1.images'.registry]
config_path = '/etc/containerd/certs.d:/etc/docker/certs.d'
";

/// A node with EKS's containerd settings, and with no name that leads anywhere but to `registry`.
fn node(registry: &Registry) -> Setup {
    let setup = nearpull(registry).registry("docker.io", registry).set("runtime.host_root", "node");
    setup.write(CONTAINERD, EKS);
    setup.set("cache.max_size", "10MiB")
}

/// Starts the proxy and installs it. From then on its setup names its address.
fn installed(setup: &Setup) -> Daemon {
    let mut daemon = started(setup);
    daemon.setup = at(setup, daemon.address());
    assert!(command(&daemon.setup, &["install"]).finish().status.success());
    eventually("the disk is scanned", || json(&daemon, "status")["disk"]["scanned"] == true);
    daemon
}

fn at(setup: &Setup, address: SocketAddr) -> Setup {
    setup.clone().set("listen", address.to_string())
}

#[derive(Debug)]
struct Report(Vec<String>);

/// Each finding as `level check: message; fix: ...`.
#[track_caller]
fn doctor(setup: &Setup, image: &[&str]) -> Report {
    let output = command(setup, &["doctor", "--json"]).args(image).finish();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.success(), findings.iter().all(|finding| finding["level"] != "fail"));
    let line = |finding: &Value| {
        let [level, check, message, fix] =
            ["level", "check", "message", "fix"].map(|key| finding[key].as_str().unwrap_or_default());
        assert_eq!(fix.is_empty(), matches!(level, "ok" | "note"), "{finding}");
        format!("{level} {check}: {message}; fix: {fix}")
    };
    Report(findings.iter().map(line).collect())
}

impl Report {
    #[track_caller]
    fn has(&self, start: &str, text: &str) -> &Self {
        assert!(self.0.iter().any(|line| line.starts_with(start) && line.contains(text)), "{self:#?}");
        self
    }

    #[track_caller]
    fn has_no(&self, start: &str) -> &Self {
        assert!(!self.0.iter().any(|line| line.starts_with(start)), "{self:#?}");
        self
    }
}

#[test]
fn stock_eks_raises_no_alarm_and_doctor_is_not_taken_for_the_runtime() {
    let registry = hub();
    let image = push_image(&registry, &[KIB]);
    let daemon = installed(&node(&registry));

    doctor(&daemon.setup, &[]).has_no("fail").has_no("warn").has("ok runtime", "first mirror");
    let report = doctor(&daemon.setup, &[IMAGE]);
    report.has_no("fail").has_no("warn").has("ok direct", image.digest()).has("ok through", "the same");
    report.has("note runtime", "has not asked");
    assert_eq!(json(&daemon, "status")["last_request"], Value::Null);

    warm_image(&daemon, &image);
    doctor(&daemon.setup, &[]).has("ok runtime", "last asked");
}

#[test]
fn each_way_in_which_the_runtime_misses_the_mirror_comes_with_its_fix() {
    let registry = Registry::start();
    let daemon = installed(&node(&registry));
    let hosts = "node/etc/containerd/certs.d/quay.io/hosts.toml";
    let ahead = format!("[host.'https://a.example']\n{}", {
        std::fs::read_to_string(daemon.setup.dir().join("node/etc/containerd/certs.d/_default/hosts.toml"))
            .unwrap()
    });
    for (file, text, start, words) in [
        (CONTAINERD, "version = 2\n".into(), "fail runtime", "sets no config_path; fix: set config_path"),
        (
            CONTAINERD,
            EKS.replace("true", "false"),
            "fail runtime",
            "certs.d:/etc/docker/certs.d/_default/hosts.toml; fix: run",
        ),
        (CONTAINERD, EKS.replace("discard", "snapshotter = 'soci'\ndiscard"), "warn runtime", "soci"),
        (hosts, "server = 'https://quay.io'\n".into(), "fail runtime", "hides _default"),
        (hosts, ahead, "fail runtime", "https://a.example comes before nearpull"),
    ] {
        daemon.setup.write(file, text);
        doctor(&daemon.setup, &[]).has(start, words).has_no("ok runtime");
    }

    command(&daemon.setup, &["uninstall"]).finish();
    std::fs::remove_dir_all(daemon.setup.dir().join(hosts).parent().unwrap()).unwrap();
    doctor(&daemon.setup, &[]).has("fail runtime", "_default/hosts.toml; fix: run `nearpull install`");
}

#[test]
fn it_needs_no_daemon_to_say_that_there_is_none() {
    let ((registry, _), closed) = (registry_with_image(&[KIB]), Port::reserve());
    let setup = at(&node(&registry), closed.address());

    let report = doctor(&setup, &[IMAGE]);

    report
        .has("fail daemon", "start `nearpull serve`")
        .has("note listener", "is closed")
        .has("ok direct", IMAGE);
    assert!(!setup.cache_dir().exists());
    let (_, closed_pipe) = std::io::pipe().unwrap();
    assert_eq!(command(&setup, &["doctor"]).finish_into(closed_pipe).status.code(), Some(1));
}

#[test]
fn a_silent_port_is_told_from_a_daemon_with_another_cache_directory() {
    let (registry, silent) = (Registry::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    doctor(&at(&node(&registry), silent.local_addr().unwrap()), &[])
        .has("fail listener", "can hang every pull");

    let daemon = started(&node(&registry));
    doctor(&at(&node(&registry), daemon.address()), &[]).has("fail daemon", "--cache-dir");
}

#[test]
fn a_cache_directory_that_cannot_be_used_is_a_failure() {
    let (registry, closed) = (Registry::start(), Port::reserve());
    for (file, words) in [("cache", "it is not a directory"), ("cache/format", "the newer format \"2\"")] {
        let setup = at(&node(&registry), closed.address());
        setup.write(file, "2\n");
        doctor(&setup, &[]).has("fail disk", words);
    }
    let daemon = installed(&node(&registry).set("cache.min_free", "100%"));
    doctor(&daemon.setup, &[]).has("warn disk", "leaves the cache 1.0 MiB of its 10.0 MiB");
}

#[test]
fn without_an_image_only_configured_registries_are_contacted() {
    let (configured, (other, _)) = (Registry::start(), registry_with_image(&[KIB]));
    let setup = node(&configured).set("default_registry", "other.test").set("upstream.hosts_dirs", ["hosts"]);
    setup.write("hosts/other.test/hosts.toml", format!("server = {:?}", other.url()));
    let daemon = installed(&setup);

    doctor(&daemon.setup, &[]).has("ok registry", HOST).has("note registry", "not contacted");
    assert_eq!(other.count(When::any()), 0);

    doctor(&daemon.setup, &["other.test/team/app:v1"]).has("ok through", "the same");
}

#[test]
fn an_unknown_authority_is_named_and_so_is_the_proxy() {
    let (authority, proxy) = (Authority::generate(), Proxy::start());
    let registry = Registry::with().tls(&authority).start();
    push_image(&registry, &[KIB]);
    let setup = node(&registry).env("HTTPS_PROXY", proxy.url()).env("HTTP_PROXY", proxy.url());
    let daemon = installed(&setup.set("upstream.ca_files", [authority.file()]));

    doctor(&daemon.setup, &[IMAGE]).has_no("fail").has("ok registry", &format!("the proxy {}", proxy.url()));
    assert!(proxy.saw(registry.address()).is_some() && proxy.saw(daemon.address()).is_none());

    let stranger = Authority::generate();
    let with = |file| daemon.setup.clone().set("upstream.ca_files", [file]);
    doctor(&with(stranger.file()), &[]).has("fail registry", "a private CA goes in ca_files");
    doctor(&with("missing.crt".into()), &[]).has("fail registry", "missing.crt: No such file");
}

#[test]
fn the_nodes_login_is_tried_and_never_shown() {
    let registry = hub();
    push_private_image(&registry);
    let daemon = installed(&node(&registry));
    doctor(&daemon.setup, &[IMAGE]).has("fail direct", "is private or does not exist");

    let setup = with_node_login(daemon.setup.clone());
    doctor(&setup, &[IMAGE]).has_no("fail").has("ok login", "opens").has("ok through", "the same");

    setup.write("password", "secret-mistyped");
    let report = doctor(&setup, &[IMAGE]);
    assert!(!format!("{:?}", report.has("fail login", "renew the login")).contains("secret-"));
}

#[test]
fn a_file_that_the_daemon_would_pass_over_is_a_failure() {
    let registry = Registry::start();
    let setup = node(&registry).set("credentials.docker_configs", ["docker.json"]);
    setup.write("docker.json", "{\n\"auths\": secret-word}");
    let daemon = installed(&setup);

    doctor(&daemon.setup, &[]).has("fail files", "docker.json:2: this is not a Docker config");
}

#[test]
fn a_dead_mirror_is_only_a_warning() {
    let (registry, closed) = (Registry::start(), Port::reserve());
    let daemon =
        installed(&node(&registry).tables(&format!("[[upstream.mirror]]\nurl = {:?}", closed.url())));

    doctor(&daemon.setup, &[]).has_no("fail").has("warn mirror", &closed.address().to_string());
}

#[test]
fn an_answer_that_differs_from_the_registrys_is_a_failure() {
    let (registry, old) = registry_with_image(&[KIB]);
    let daemon = installed(&node(&registry));
    warm_image(&daemon, &old);
    let moved = Registry::start();
    push_image(&moved, &[2 * KIB]);
    registry.always(When::any(), Fault::status(503));

    let report = doctor(&daemon.setup.clone().registry(HOST, &moved), &[IMAGE]);

    report.has("fail through", old.digest()).has("fail through", "detail=stale");
}

#[test]
fn each_mistake_in_the_configuration_is_a_finding() {
    let setup = unconfigured().set("cache.max_size", "lots").set("log.levle", "info");

    doctor(&setup, &[]).has("fail config", "cache.max_size").has("fail config", "did you mean level?");
}

#[test]
fn a_missing_certificate_and_a_peer_that_is_down_are_warnings() {
    let (registry, own, other) = (Registry::start(), Port::reserve(), Port::reserve());
    let setup = (node(&registry).set("peers.listen", own.address().to_string()).set("peers.tls_dir", "peer"))
        .set("peers.members", [own.address().to_string(), other.address().to_string()]);
    let daemon = installed(&setup);
    doctor(&daemon.setup, &[]).has_no("fail").has("warn peers", "without a certificate");

    let authority = Authority::generate();
    let identity = authority.issue("nearpull-peer");
    for (name, file) in [("ca.crt", authority.file()), ("tls.crt", identity.cert), ("tls.key", identity.key)]
    {
        setup.write(&format!("peer/{name}"), std::fs::read(file).unwrap());
    }
    eventually("the certificate is read and the peer probed", || {
        let peers = &json(&daemon, "status")["peers"];
        peers["certificate_expires"].is_u64() && peers["members"][0]["problem"].is_string()
    });

    let report = doctor(&daemon.setup, &[]);
    report
        .has("ok peers", "the certificate ends in")
        .has("warn peers", &format!("0 of 1 peer up; {}", other.address()));
}

#[test]
fn where_it_cannot_see_the_node_it_repeats_what_the_agent_finds() {
    let registry = Registry::start();
    let daemon = installed(&node(&registry));
    let blind = daemon.setup.clone().set("runtime.host_root", "absent");
    doctor(&blind, &[]).has("warn runtime", "no agent has reported");

    let _agent = Process::spawn(&mut command(&daemon.setup, &["agent"]));
    eventually("the agent reports", || json(&daemon, "status")["agent"]["mirror_in_place"] == true);
    doctor(&blind, &[]).has_no("fail").has("ok runtime", "the agent keeps nearpull");

    daemon.setup.write(CONTAINERD, "version = 2\n");
    eventually("the agent notices", || json(&daemon, "status")["agent"]["mirror_ignored"] == true);
    doctor(&blind, &[]).has("fail runtime", "ignores its mirrors").has("warn agent", "set config_path");
}
