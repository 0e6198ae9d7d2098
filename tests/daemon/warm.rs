//! `warm`, `pin`, `unpin` and `rm`, and the agent, as a user runs them beside the proxy.

use std::{os::unix::net::UnixStream, process::Output};

use nearpull_testkit::{
    Daemon, Fault, Finish, Image, KIB, MIB, Port, Process, Registry, Setup, When, eventually,
};
use serde_json::{Value, json};

use crate::scene::*;

const V1: &str = "registry.test/team/app:v1";
const V2: &str = "registry.test/team/app:v2";

fn run(setup: &Setup, args: &[&str]) -> Output {
    setup.program().args(args).arg("--cache-dir").arg(setup.cache_dir()).finish()
}

/// The admin socket opens a moment after the port.
fn ask(daemon: &Daemon, args: &[&str]) -> Output {
    let socket = nearpull_admin::socket_path(daemon.setup.cache_dir());
    eventually("the admin socket opens", || UnixStream::connect(&socket).is_ok());
    run(&daemon.setup, args)
}

#[track_caller]
fn succeeds(daemon: &Daemon, args: &[&str]) -> String {
    let output = ask(daemon, args);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fails(setup: &Setup, args: &[&str]) -> String {
    let output = run(setup, args);
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn holds(daemon: &Daemon, image: &Image) -> bool {
    image.blobs().all(|blob| daemon.blob_file(HOST, blob).exists())
}

/// Sends more than a cache of 10 MiB can hold through it.
fn churn(registry: &Registry, daemon: &Daemon) {
    for _ in 0..12 {
        warm_blob(daemon, &push_blob(registry, MIB));
    }
}

#[test]
fn a_warm_image_is_pulled_with_the_registry_stopped() {
    let (registry, image) = (hub(), Image::new(&[MIB, KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    let daemon = nearpull(&registry).start();
    let printed: Value = serde_json::from_str(&succeeds(&daemon, &["warm", "--json", V1])).unwrap();
    assert_eq!(
        printed,
        json!([{"image": V1, "digest": image.digest(), "size": image.size(), "public": true}])
    );
    assert!(holds(&daemon, &image) && !holds(&daemon, &image.foreign[0]));

    succeeds(&daemon, &["warm", "--platform", "linux/s390x", V1]);
    assert!(holds(&daemon, &image.foreign[0]));
    registry.stop();
    app(&daemon).pull("v1", &image).unwrap();
}

#[test]
fn each_failure_is_named_with_its_kind_and_the_other_images_go_on() {
    let (registry, image) = (Registry::start(), Image::new(&[KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    registry.always(When::manifests().naming("down"), Fault::status(503));
    let daemon = nearpull(&registry).set("upstream.answer_timeout", "5s").start();
    let kinds = |args: &[&str]| {
        let output = ask(&daemon, args);
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(args[2]));
        let printed: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        printed.iter().map(|entry| entry["error"]["kind"].clone()).collect::<Value>()
    };
    assert_eq!(
        kinds(&["warm", "--json", V2, "registry.test/down", V1]),
        json!(["not_found", "unavailable", null])
    );
    assert_eq!(kinds(&["warm", "--json", V1, "--platform=linux/riscv64"]), json!(["no_platform"]));
    assert!(holds(&daemon, &image));
}

#[test]
fn a_pin_outlasts_eviction_and_a_restart_until_it_is_dropped() {
    let (registry, image) = registry_with_image(&[3 * MIB]);
    let daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();
    succeeds(&daemon, &["pin", V1]);
    let daemon = daemon.restart();
    churn(&registry, &daemon);
    assert!(holds(&daemon, &image));

    assert_eq!(succeeds(&daemon, &["unpin", V1]), format!("{V1}: unpinned\n"));
    assert!(fails(&daemon.setup, &["unpin", V1]).contains("not pinned"));
    churn(&registry, &daemon);
    assert!(!holds(&daemon, &image));
}

#[test]
fn a_pin_moves_with_its_tag() {
    let (registry, old) = registry_with_image(&[3 * MIB]);
    let daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();
    succeeds(&daemon, &["pin", V1]);
    let new = push_image(&registry, &[3 * MIB]);
    assert!(succeeds(&daemon, &["pin", V1]).contains(new.digest()));
    churn(&registry, &daemon);
    assert!(holds(&daemon, &new) && !holds(&daemon, &old));
}

#[test]
fn a_pin_beyond_the_cap_is_refused_before_it_is_downloaded() {
    let (registry, first) = registry_with_image(&[6 * MIB]);
    let second = Image::new(&[6 * MIB]);
    registry.push(APP, "v2", &second);
    let daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();
    succeeds(&daemon, &["pin", V1]);
    let refusal = fails(&daemon.setup, &["pin", V2]);
    assert!(refusal.contains(V2) && refusal.contains("max_size"), "{refusal}");
    assert_eq!(registry.count(When::blob(&second.layers[0])), 0);
    assert!(holds(&daemon, &first));
}

#[test]
fn rm_deletes_an_image_but_not_a_layer_that_another_pin_holds() {
    let (registry, first) = registry_with_image(&[MIB, MIB]);
    let second = Image::of(vec![first.layers[0].clone()]);
    registry.push(APP, "v2", &second);
    let daemon = nearpull(&registry).start();
    succeeds(&daemon, &["pin", V1, V2]);
    registry.stop();
    assert!(succeeds(&daemon, &["rm", V1]).contains("removed, 1.0 MiB freed"));
    assert!(holds(&daemon, &second) && !daemon.blob_file(HOST, &first.layers[1]).exists());
    assert!(fails(&daemon.setup, &["rm", V1]).contains("not in the cache"));
}

#[test]
fn a_private_image_needs_the_nodes_login_and_stays_private() {
    let registry = hub();
    let image = push_private_image(&registry);
    let refusal = ask(&nearpull(&registry).start(), &["warm", "--json", V1]);
    assert!(String::from_utf8_lossy(&refusal.stdout).contains("\"denied\""), "{refusal:?}");

    let daemon = with_node_login(nearpull(&registry)).start();
    assert!(succeeds(&daemon, &["warm", "--json", V1]).contains("\"public\": false"));
    assert!(holds(&daemon, &image));
    assert!(app(&daemon).pull("v1", &image).is_err());
}

#[test]
fn with_no_daemon_the_error_says_where_it_looked() {
    let setup = unconfigured();
    let error = fails(&setup, &["warm", V1, V2]);
    assert!(
        error.starts_with("nearpull: no proxy answers at") && error.contains("run/admin.sock"),
        "{error}"
    );
}

#[test]
fn the_agent_writes_the_mirror_config_once_the_daemon_answers() {
    let (setup, port) = (unconfigured(), Port::reserve());
    let (hosts, heartbeat) = (setup.dir().join("certs.d/_default/hosts.toml"), setup.dir().join("heartbeat"));
    let setup = (setup.clone().listen(&[port.address()]).set("listen", [port.address().to_string()]))
        .set("runtime.host_root", setup.dir())
        .set("runtime.hosts_dir", "/certs.d");
    let heartbeat = format!("--heartbeat={}", heartbeat.display());
    let mut command = setup.program();
    command
        .args(["agent", &heartbeat, "--config"])
        .arg(setup.config_file())
        .arg("--cache-dir")
        .arg(setup.cache_dir());
    let mut agent = Process::spawn(&mut command);
    eventually("the agent misses the proxy", || agent.log().contains("no proxy answers"));
    eventually("it is live all the same", || run(&setup, &["agent", "--check", &heartbeat]).status.success());
    assert!(!hosts.exists());

    let _daemon = setup.start();
    eventually("the mirror config is written", || hosts.exists());
    assert!(agent.stop().success());
}

#[test]
fn a_warm_whose_layer_is_always_cut_at_the_same_byte_gives_up() {
    let (registry, image) = registry_with_image(&[MIB]);
    registry.always(When::blob(&image.layers[0]), Fault::CutAt(KIB));
    let daemon = nearpull(&registry).start();

    assert!(!ask(&daemon, &["warm", V1]).status.success());

    assert!(registry.count(When::blob(&image.layers[0])) <= 10, "{}", registry.count(When::blobs()));
}
