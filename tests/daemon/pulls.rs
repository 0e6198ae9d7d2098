//! The account of image pulls: records, totals, and what a client is told in an outage.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    time::Duration,
};

use nearpull_testkit::{
    Call, Daemon, Fault, Finish, Gate, Image, KIB, MIB, Registry, Reply, When, eventually,
};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    commands::{command, json, started},
    scene::*,
};

fn text(daemon: &Daemon, arguments: &[&str]) -> String {
    let output = command(&daemon.setup, arguments).finish();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Waits until there are `count` pulls and none is running.
#[track_caller]
fn pulls(daemon: &Daemon, count: usize) -> Vec<Value> {
    let list = || json(daemon, "pulls").as_array().unwrap().clone();
    eventually("the pulls have ended", || {
        list().iter().filter(|it| it["result"] != "running").count() == count
    });
    list()
}

fn totals(daemon: &Daemon) -> Value {
    json(daemon, "status")["pulls"]["day"].take()
}

fn complete_pulls(daemon: &Daemon) -> u64 {
    totals(daemon)["times"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum()
}

fn time(pull: &Value, phase: &str) -> f64 {
    pull["time"][phase].as_f64().unwrap()
}

/// With its manifests.
fn size(image: &Image) -> u64 {
    image.size() + image.index.iter().chain([&image.manifest]).map(|it| it.content.size()).sum::<u64>()
}

#[test]
fn a_pull_is_one_record_one_log_line_and_one_observation() {
    let (registry, image) = (hub(), Image::new(&[2 * MIB, MIB, KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    let daemon = started(&nearpull(&registry));
    warm_image(&daemon, &image);
    app(&daemon).pull(image.digest(), &image).unwrap();

    let [cold, warm] = &pulls(&daemon, 2)[..] else { panic!() };
    assert_eq!((&cold["image"], &cold["tag"]), (&json!("registry.test/team/app"), &json!("v1")));
    assert_eq!(
        (&cold["result"], &cold["layers"], &cold["layers_present"]),
        (&json!("complete"), &json!(3), &json!(0))
    );
    assert_eq!((&cold["bytes"]["registry"], &cold["bytes"]["cache"]), (&json!(size(&image)), &json!(0)));
    assert_eq!((&warm["bytes"]["registry"], &warm["bytes"]["cache"]), (&json!(0), &json!(size(&image))));
    assert!(cold["digest"] == image.digest() && warm["digest"] == image.digest() && warm["tag"].is_null());
    let kinds: Vec<_> =
        cold["steps"].as_array().unwrap().iter().map(|step| step["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["tag", "manifest", "manifest", "config", "layer", "layer", "layer"]);

    daemon.wait_for_log(&format!(
        "image pull image=registry.test/team/app:v1 digest={} result=complete",
        image.digest()
    ));
    let metrics = || Call::new(daemon.address(), "/metrics").get().text();
    eventually("both are counted", || metrics().contains("nearpull_pull_seconds_count 2\n"));
    let drawn = text(&daemon, &["pulls", "registry.test/team/app:v1"]);
    let bar =
        drawn.lines().find(|line| line.starts_with(&format!("layer {}", &image.layers[0].digest()[7..19])));
    assert!(bar.is_some_and(|bar| bar.contains("2.0 MiB  registry") && bar.contains("|  1: ")), "{drawn}");
    assert!(
        !drawn.contains("cache") && text(&daemon, &["pulls", "other"]).starts_with("No pull of docker.io/")
    );
    assert!(text(&daemon, &["status"]).lines().nth(1).unwrap().starts_with("Not from a registry  50%"));
}

#[test]
fn the_time_of_a_slow_pull_is_explained_in_full() {
    let (registry, image) = registry_with_image(&[MIB]);
    let (delay, gate) = (Duration::from_millis(300), Gate::closed());
    registry.once(When::manifests(), Fault::Delay(delay));
    registry.times(2, When::blob(&image.config), Fault::status(503));
    registry.always(When::blob(&image.layers[0]), Fault::HoldAt(MIB / 2, gate.clone()));
    let daemon = started(&nearpull(&registry));

    std::thread::scope(|scope| {
        scope.spawn(|| app(&daemon).pull("v1", &image).unwrap());
        gate.wait_for(1);
        eventually("it shows while it runs", || {
            let pull = json(&daemon, "pulls")[0].take();
            pull["result"] == "running" && time(&pull, "download") >= 0.3
        });
        gate.open();
    });

    let pull = pulls(&daemon, 1).remove(0);
    assert_eq!(pull["retries"], 2);
    assert!(["registry", "retries", "download"].iter().all(|phase| time(&pull, phase) >= 0.29), "{pull:#}");
    let sum: f64 = pull["time"].as_object().unwrap().keys().map(|phase| time(&pull, phase)).sum();
    assert!((sum - pull["seconds"].as_f64().unwrap()).abs() < 0.01, "{pull:#}");
}

#[test]
fn what_was_downloaded_ahead_of_a_pull_counts_under_its_source_once() {
    let (registry, image) = registry_with_image(&[MIB]);
    let daemon = started(&nearpull(&registry));
    text(&daemon, &["warm", "registry.test/team/app:v1"]);
    (0..2).for_each(|_| app(&daemon).pull("v1", &image).unwrap());

    let layers: Vec<_> = pulls(&daemon, 2).iter().map(|pull| pull["steps"][3].clone()).collect();
    assert_eq!((&layers[0]["source"], &layers[0]["prefetched"]), (&json!("registry"), &json!(true)));
    assert_eq!((&layers[1]["source"], &layers[1]["prefetched"]), (&json!("cache"), &json!(false)));
}

#[test]
fn a_node_that_a_peer_fed_says_that_its_bytes_did_not_come_from_a_registry() {
    let ((registry, image), cluster) = (registry_with_image(&[4 * MIB]), Cluster::of(2));
    let nodes = cluster.start(&registry);
    nodes.iter().for_each(|node| warm_image(node, &image));

    assert!(pulls(&nodes[1], 1)[0]["bytes"]["peer"].as_u64() >= Some(image.size()));
    let status = text(&nodes[1], &["status"]);
    assert!(status.contains("Not from a registry  100%") && status.contains("from peer"), "{status}");
}

#[test]
fn history_and_totals_outlive_an_upgrade_a_restart_and_a_kill() {
    let (registry, image) = registry_with_image(&[MIB]);
    let setup = nearpull(&registry);
    let is_up = || command(&setup, &["status"]).finish().status.success();
    let mut old = started(&setup);
    warm_image(&old, &image);
    let mut new = setup.start();
    new.wait_for_log("listening");
    assert!(old.stop().success());
    warm_image(&new, &image);
    eventually("the new process counts the old one's pull too", || is_up() && complete_pulls(&new) == 2);
    assert!(new.stop().success());

    let mut third = setup.start();
    warm_image(&third, &image);
    let saved =
        || fs::read_to_string(setup.cache_dir().join("v1/history/pulls.jsonl")).unwrap().lines().count() - 1;
    eventually("the third pull is saved", || saved() == 3);
    eventually("its totals are too", || {
        let totals = fs::read(setup.cache_dir().join("v1/history/totals.json")).unwrap();
        let totals: nearpull_admin::PullTimeline = serde_json::from_slice(&totals).unwrap();
        totals.periods(0).all.times.count() == 3
    });
    third.kill();

    let last = setup.start();
    eventually("all are counted", || is_up() && complete_pulls(&last) == 3);
    assert_eq!((&totals(&last)["served"], pulls(&last, 3).len()), (&json!(3 * size(&image)), 3));
    assert_eq!(totals(&last)["downloaded"]["registry"], size(&image));
    assert_eq!(json(&last, "status")["traffic"]["served"], 0);
    // 0.1.0 refuses to take over a cache directory with any other name at its top.
    let mut top: Vec<_> =
        fs::read_dir(setup.cache_dir()).unwrap().map(|it| it.unwrap().file_name()).collect();
    top.sort();
    assert_eq!(top, ["format", "run", "v1"]);
}

#[test]
fn a_history_that_cannot_be_written_is_kept_in_memory() {
    let (registry, image) = registry_with_image(&[KIB]);
    let setup = nearpull(&registry);
    fs::create_dir_all(setup.cache_dir().join("v1")).unwrap();
    fs::write(setup.cache_dir().join("v1/history"), "in the way").unwrap();
    let daemon = started(&setup);
    warm_image(&daemon, &image);

    daemon.wait_for_log("cannot save the history of pulls");
    eventually("it is counted", || complete_pulls(&daemon) == 1);
    assert_eq!(pulls(&daemon, 1)[0]["result"], "complete");
}

#[test]
fn in_an_outage_the_status_line_and_the_record_name_the_registry_and_the_cause() {
    let registry = Registry::start();
    let body = json!({"errors": [{"code": "UNAVAILABLE", "message": "b\u{e4}ck\r\nx-evil: soon \u{1b}[2J"}]});
    registry.always(When::any(), Fault::reply(Reply::json(503, &body)));
    let daemon = started(&nearpull(&registry));

    let mut stream = TcpStream::connect(daemon.address()).unwrap();
    write!(stream, "HEAD /v2/{APP}/manifests/v1?ns={HOST} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
        .unwrap();
    let head: Vec<_> = BufReader::new(stream).lines().map(Result::unwrap).collect();

    assert!(
        head[0].starts_with("HTTP/1.1 502 Bad Gateway: the registry registry.test is unavailable: "),
        "{head:?}"
    );
    assert!(head[0].contains("answered 503 Service Unavailable") && head[0].is_ascii(), "{head:?}");
    assert!(!head.iter().any(|line| line.starts_with("x-evil")));
    let pull = pulls(&daemon, 1).remove(0);
    assert!(
        pull["result"] == "failed" && pull["cause"].as_str().unwrap().contains("answered 503"),
        "{pull:#}"
    );
    assert!(time(&pull, "retries") > 0.0 && !text(&daemon, &["pulls"]).contains('\u{1b}'), "{pull:#}");
}
