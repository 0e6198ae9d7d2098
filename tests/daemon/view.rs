//! The `--cluster` commands, through a real guard to real daemons and to nodes with scripted faults.

use std::{net::SocketAddr, os::unix::fs::symlink, process::Command};

use nearpull_testkit::{
    Authority, Bucket, Daemon, Finish, KIB, Kubernetes, Process, Registry, Setup, SimulatedNode, eventually,
};
use serde_json::{Value, json};

use crate::{cluster::certify, commands::started, scene::*};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const IMAGE: &str = "registry.test/team/app:v1";
/// No node that answers is late on a busy machine.
const PATIENT: &str = "--timeout=60s";

fn start_daemon(address: SocketAddr, peers: &Authority, setup: Setup) -> Daemon {
    let setup = setup.set("runtime.kind", "external");
    let tls_dir = certify(&setup, peers);
    started(&setup.set("peers.listen", address.to_string()).set("peers.tls_dir", tls_dir))
}

/// A guard, and a real daemon for each name.
fn cluster<const N: usize>(names: [&str; N], registry: &Registry) -> (Kubernetes, Process, [Daemon; N]) {
    cluster_with(names, || nearpull(registry).registry("docker.io", registry))
}

fn cluster_with<const N: usize>(
    names: [&str; N],
    setup: impl Fn() -> Setup,
) -> (Kubernetes, Process, [Daemon; N]) {
    let cluster = Kubernetes::start(unconfigured());
    let daemons =
        names.map(|name| start_daemon(cluster.add_node(name, Some(VERSION)), &cluster.peers, setup()));
    let guard = start_guard(&cluster);
    eventually("every node has its certificate", || {
        nodes(&cluster).iter().all(|node| node["answered"] == true)
    });
    (cluster, guard, daemons)
}

fn start_guard(cluster: &Kubernetes) -> Process {
    cluster.start_guard(&["--peer-secret=nearpull-peer"])
}

/// Both outputs, with single spaces between the columns.
fn text(mut command: Command) -> String {
    let output = command.finish();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

#[track_caller]
fn json(cluster: &Kubernetes, arguments: &[&str]) -> Value {
    let output = cluster.command(arguments).args(["--cluster", "--json", PATIENT]).finish();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn nodes(cluster: &Kubernetes) -> Vec<Value> {
    json(cluster, &["status"])["nodes"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    words.iter().for_each(|words| assert!(text.contains(words), "no {words:?} in:\n{text}"));
}

#[test]
fn an_image_and_its_pulls_are_traced_to_their_nodes() {
    let (registry, image) = registry_with_image(&[64 * KIB]);
    let (cluster, _guard, [a, _b, c]) = cluster(["a", "b", "c"], &registry);
    warm_image(&c, &image);
    warm_image(&a, &image);
    eventually("both pulls are counted", || {
        json(&cluster, &["status"])["totals"]["pulls"]["day"]["served"].as_u64() >= Some(2 * 64 * KIB)
    });

    assert_eq!(json(&cluster, &["ls", IMAGE])["images"][0]["nodes"], json!(["a", "c"]));
    assert_eq!(json(&cluster, &["ls", "registry.test/team/app:v2"])["images"], json!([]));
    assert_says(&text(cluster.command(&["ls", "--cluster", PATIENT])), &[IMAGE, "2 of 3"]);
    let pulled_on = |arguments: &[&str]| {
        Vec::from_iter(
            json(&cluster, arguments)["pulls"].as_array().unwrap().iter().map(|it| it["node"].clone()),
        )
    };
    assert_eq!(pulled_on(&["pulls", IMAGE]), ["c", "a"]);
    assert_eq!(pulled_on(&["pulls", "--limit=1"]), ["a"]);
    assert!(pulled_on(&["pulls", "--pod=shop/web-0"]).is_empty());
}

#[test]
fn the_bucket_is_listed_beside_the_nodes() {
    let ((registry, only_there), bucket) = (registry_with_image(&[KIB]), Bucket::start());
    let setup = || nearpull(&registry).bucket(&bucket);
    let mut gone = setup().start();
    app(&gone).pull("v1", &only_there).unwrap();
    gone.stop();
    let (cluster, _guard, [a]) = cluster_with(["a"], setup);
    let listed = |filter: &str| {
        let images = json(&cluster, &["ls", filter])["images"].as_array().unwrap().clone();
        Value::from_iter(images.iter().map(|it| json!([it["digest"], it["nodes"], it["in_bucket"]])))
    };

    for filter in
        [IMAGE, "registry.test/team/app", &format!("registry.test/team/app@{}", only_there.digest())]
    {
        assert_eq!(listed(filter), json!([[only_there.digest(), [], true]]), "{filter}");
    }
    assert_says(&text(cluster.command(&["ls", "--cluster", PATIENT])), &[IMAGE, "0 of 1 0 yes"]);
    assert_says(
        &text(cluster.command(&["ls", "--cluster", PATIENT, "registry.test/other"])),
        &["nor in the bucket"],
    );

    bucket.stop();
    let on_node = push_image(&registry, &[KIB]);
    warm_image(&a, &on_node);
    assert_eq!(listed(IMAGE), json!([[on_node.digest(), ["a"], null]]));
    assert_says(
        &text(cluster.command(&["ls", "--cluster", PATIENT])),
        &["The bucket is not included", "refused"],
    );
}

#[test]
fn doctor_folds_what_the_nodes_have_in_common() {
    let registry = Registry::start();
    let (cluster, _guard, [_a, b]) = cluster(["a", "b"], &registry);
    b.setup.clone().set("no_such_key", 1).config_file();

    let output = cluster.command(&["doctor", "--cluster", PATIENT]).finish();
    assert_says(&String::from_utf8_lossy(&output.stdout), &["no_such_key", "on: b"]);
    assert_eq!(output.status.code(), Some(1));

    b.setup.config_file();
    let report = json(&cluster, &["doctor"]);
    let daemon = report["findings"].as_array().unwrap().iter().filter(|finding| finding["check"] == "daemon");
    assert_eq!(Vec::from_iter(daemon.map(|finding| &finding["nodes"])), [&json!(["a", "b"])]);
}

#[test]
fn each_node_that_does_not_answer_is_listed_with_the_reason() {
    let cluster = Kubernetes::start(unconfigured());
    cluster.add_node("bare", None);
    cluster.add_node("closed", Some(VERSION));
    let _old = SimulatedNode::start(cluster.add_node("old", Some("0.1.0")), &cluster.peers, |_, _| None);
    let garbled = |_: &str, _: &str| Some("<html>".into());
    let _garbled = SimulatedNode::start(cluster.add_node("garbled", Some(VERSION)), &cluster.peers, garbled);
    let _stranger =
        SimulatedNode::start(cluster.add_node("stranger", Some(VERSION)), &Authority::generate(), garbled);
    let _guard = start_guard(&cluster);

    let reasons = |node: &Value| {
        let reasons = node["attention"].as_array().unwrap().iter().map(|it| it["reason"].as_str().unwrap());
        format!("{}: {}", node["name"].as_str().unwrap(), Vec::from_iter(reasons).join(" "))
    };
    assert_eq!(
        Vec::from_iter(nodes(&cluster).iter().map(reasons)),
        [
            "bare: no_pod",
            "closed: no_answer",
            "garbled: no_answer",
            "old: another_version",
            "stranger: cut_off_from_peers"
        ]
    );
    assert_eq!(json(&cluster, &["ls"])["unanswered"].as_array().unwrap().len(), 5);
}

#[test]
fn silent_nodes_are_given_up_on() {
    let cluster = Kubernetes::start(unconfigured());
    let _silent = ["a", "b"].map(|name| SimulatedNode::silent(cluster.add_node(name, Some(VERSION))));
    let _guard = start_guard(&cluster);

    for command in ["status", "doctor", "ls", "pulls"] {
        assert_says(
            &text(cluster.command(&[command, "--cluster", "--timeout=100ms"])),
            &["it did not answer in time"],
        );
    }
}

#[test]
fn what_a_node_says_does_not_steer_the_terminal() {
    let cluster = Kubernetes::start(unconfigured());
    let _node = SimulatedNode::start(cluster.add_node("a", Some(VERSION)), &cluster.peers, |route, _| {
        let evil = "\x1b[2J\u{9b}1m\r\nevil";
        let answer = match route {
            "summary" => json!({"version": evil, "attention": [{"reason": "later", "detail": evil}]}),
            "doctor" => json!([{"check": evil, "level": "warn", "message": evil, "fix": evil}]),
            "pull-times" => json!([1.0]),
            "pulls" => {
                let step = json!({"kind": "layer", "source": evil});
                json!([{"id": evil, "image": "r.test/a", "started": 1e300, "result": "failed", "cause": evil, "steps": [step]}])
            }
            _ => json!(evil),
        };
        Some(answer.to_string())
    });
    let _guard = start_guard(&cluster);

    for command in ["status", "doctor", "ls", "pulls"] {
        let output = cluster.command(&[command, "--cluster", PATIENT]).finish();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            text.contains("evil") && !text.contains(['\x1b', '\u{9b}', '\r']) && !text.contains("\nevil"),
            "{text}"
        );
    }
}

#[test]
fn the_guard_answers_only_a_short_lived_token_of_the_viewers_account() {
    let (registry, image) = registry_with_image(&[KIB]);
    let (cluster, _guard, [a]) = cluster(["a"], &registry);
    warm_image(&a, &image);
    let ask = |token: &str| {
        cluster.ask_guard(
            "/v1/images",
            &[("nearpull-token", token), ("nearpull-query", r#"{"timeout_ms":60000}"#)],
        )
    };

    assert_says(&ask(&cluster.token("nearpull-view", "nearpull-view", 600)).1, &[IMAGE]);
    assert_eq!(cluster.ask_guard("/v1/images", &[]).0, 401);
    for token in [
        "garbage".into(),
        cluster.token("default", "nearpull-view", 600),
        cluster.token("nearpull-view", "https://kubernetes.default.svc", 600),
        cluster.token("nearpull-view", "nearpull-view", 86_400),
        Kubernetes::start(unconfigured()).token("nearpull-view", "nearpull-view", 600),
    ] {
        let (status, body) = ask(&token);
        assert_eq!((status, body.contains(APP)), (401, false), "{body}");
    }
}

#[test]
fn without_the_guard_or_the_peers_the_commands_say_what_the_api_server_knows() {
    let cluster = Kubernetes::start(unconfigured());
    cluster.add_node("bare", None);
    cluster.add_node("old", Some("0.1.0"));
    let known = ["no pod bare", "another version old 0.1.0"];

    let status = text(cluster.command(&["status", "--cluster"]));
    assert_says(&status, &[known[0], known[1], "cannot reach the guard"]);

    let _guard = cluster.start_guard(&[]);
    assert_says(&text(cluster.command(&["status", "--cluster"])), &known);
    for command in ["status", "doctor", "ls", "pulls"] {
        assert_says(&text(cluster.command(&[command, "--cluster"])), &["peers.enabled=true"]);
    }
    assert_says(
        &text(cluster.command(&["ls", "--cluster", "-n", "other"])),
        &["not installed in the namespace other"],
    );
}

#[test]
fn the_plug_in_is_the_same_program_under_another_name() {
    let (cluster, setup) = (Kubernetes::start(unconfigured()), unconfigured());
    cluster.add_node("bare", None);
    let _guard = start_guard(&cluster);
    let plug_in = setup.dir().join("kubectl-nearpull");
    symlink(env!("CARGO_BIN_EXE_nearpull"), &plug_in).unwrap();

    let mut command = Command::new(plug_in);
    command.env_clear().arg("--kubeconfig").arg(cluster.kubeconfig()).args(["--context=c", "status"]);

    assert_says(&text(command), &["1 needs attention", "no pod bare"]);
}
