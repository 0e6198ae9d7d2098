//! `status`, `ls`, and the manners of the command line.

use std::{
    io::pipe,
    process::{Command, Output},
};

use nearpull_testkit::{Daemon, Fault, Finish, Gate, Image, KIB, MIB, Registry, Setup, When, eventually};
use serde_json::{Value, json};

use crate::scene::*;

pub fn command(setup: &Setup, arguments: &[&str]) -> Command {
    let mut command = setup.program();
    command.env("NEARPULL_CONFIG", setup.config_file()).env("NEARPULL_CACHE_DIR", setup.cache_dir());
    command.args(arguments);
    command
}

/// The admin socket comes a moment after the port.
pub fn started(setup: &Setup) -> Daemon {
    let daemon = setup.start();
    eventually("the admin socket is there", || setup.cache_dir().join("run/admin.sock").exists());
    daemon
}

/// The output of a command that succeeds, and says nothing on standard error.
#[track_caller]
fn text(daemon: &Daemon, arguments: &[&str]) -> String {
    let Output { status, stdout, stderr } = command(&daemon.setup, arguments).finish();
    assert_eq!((status.code(), &*String::from_utf8_lossy(&stderr)), (Some(0), ""));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
pub fn json(daemon: &Daemon, name: &str) -> Value {
    serde_json::from_str(&text(daemon, &[name, "--json"])).unwrap()
}

/// The line that starts with `start`, with single spaces between its columns.
#[track_caller]
fn line(daemon: &Daemon, name: &str, start: &str) -> String {
    let text = text(daemon, &[name]);
    let line = text.lines().find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("{text}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn status_says_whether_the_runtime_asks_and_what_was_saved() {
    let (registry, blob) = registry_with_blob(MIB);
    let daemon = started(&nearpull(&registry));
    assert_eq!(line(&daemon, "status", "Runtime"), "Runtime has not asked since the start");
    assert_eq!(json(&daemon, "status")["traffic"]["hit_ratio"], Value::Null);

    warm_blob(&daemon, &blob);
    eventually("the fill has ended", || json(&daemon, "status")["fills"] == json!([]));
    for _ in 0..3 {
        app(&daemon).blob(&blob).get().assert_is(&blob);
    }

    let status = json(&daemon, "status");
    let traffic = json!({
        "requests": 4, "hits": 3, "hit_ratio": 0.75, "stale": 0, "served": 4 * MIB, "saved": 3 * MIB,
        "from_registry": MIB, "from_mirrors": 0, "from_peers": 0, "from_bucket": 0,
        "resumes": 0, "digest_mismatches": 0,
    });
    assert_eq!((&status["traffic"], &status["registries"][0]["traffic"]), (&traffic, &traffic));
    assert_eq!(status["listen"], json!([daemon.address()]));
    assert!(status["last_request"].as_u64() >= status["started"].as_u64());
    assert_eq!(line(&daemon, "status", HOST), "registry.test 4 4.0 MiB 3.0 MiB (75%) - ok");
    eventually("the blob is counted", || json(&daemon, "status")["disk"]["stored"].as_u64() >= Some(MIB));
}

#[test]
fn status_shows_a_download_that_is_stuck() {
    let ((registry, blob), gate) = (registry_with_blob(512 * KIB), Gate::closed());
    registry.always(When::blob(&blob), Fault::HoldAt(128 * KIB, gate.clone()));
    let daemon = started(&nearpull(&registry));
    let response = app(&daemon).blob(&blob).open();

    eventually("a quarter has come", || json(&daemon, "status")["fills"][0]["bytes"] == 128 * KIB);
    let row = line(&daemon, "status", "registry.test/team/app");
    assert!(row.contains(&format!("{} 25% of 512.0 KiB registry", &blob.digest()[7..19])), "{row}");
    gate.open();
    response.verify(&blob).unwrap();
}

#[test]
fn status_shows_a_registrys_quota_and_its_outage() {
    let (registry, image) = registry_with_image(&[KIB]);
    let quota = Fault::edit(|_, reply| {
        reply.header("ratelimit-limit", "100;w=21600").header("ratelimit-remaining", "76;w=21600")
    });
    registry.always(When::manifests(), quota);
    let daemon = started(&nearpull(&registry));
    warm_image(&daemon, &image);
    assert!(line(&daemon, "status", "registry.test ").ends_with("76 of 100 left ok"));

    registry.always(When::any(), Fault::status(503));
    assert_eq!(app(&daemon).manifest("v1").head().cache_status(), STALE);

    assert!(line(&daemon, "status", "registry.test ").ends_with("answered 503 Service Unavailable"));
    assert_eq!(line(&daemon, "status", "Faults"), "Faults 1 stale answer");
}

#[test]
fn ls_tells_pinned_from_unpinned_and_whole_from_partial() {
    let registry = Registry::start();
    let (whole, partial) = (Image::new(&[MIB]), Image::new(&[KIB]));
    registry.push(APP, "v1", &whole);
    registry.push(APP, "v2", &partial);
    let daemon = started(&nearpull(&registry));
    assert_eq!(json(&daemon, "ls"), json!([]));

    text(&daemon, &["pin", "REGISTRY.test/team/app:v1"]);
    app(&daemon).manifest("v2").get().assert_status(200);

    let images = json(&daemon, "ls");
    let facts = |image: &Value| ["digest", "size", "pinned_by", "complete"].map(|key| image[key].clone());
    assert_eq!(json!(facts(&images[0])), json!([whole.digest(), whole.size(), ["cli"], true]));
    assert_eq!(json!(facts(&images[1])), json!([partial.digest(), 0, [], false]));
    let row = line(&daemon, "ls", "registry.test/team/app:v1");
    assert!(row.contains(" 1.0 MiB ") && row.ends_with(" ago yes yes no"), "{row}");
    assert_eq!(text(&daemon, &["ls", "-q"]), "registry.test/team/app:v1\nregistry.test/team/app:v2\n");
}

#[test]
fn without_a_daemon_the_error_names_the_socket() {
    let setup = unconfigured();
    for name in ["status", "ls"] {
        let output = command(&setup, &[name]).finish();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
        assert!(String::from_utf8_lossy(&output.stderr).contains("cache/run/admin.sock"));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (registry, _) = registry_with_image(&[KIB]);
    let daemon = started(&nearpull(&registry));
    for arguments in [
        &["warm", "registry.test/team/app:v1"][..],
        &["status"],
        &["status", "--json"],
        &["ls"],
        &["ls", "--json"],
        &["completions", "bash"],
        &["--help"],
        &["--version"],
    ] {
        let (_, writer) = pipe().unwrap();
        let output = command(&daemon.setup, arguments).finish_into(writer);
        assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
    }
}

#[test]
fn the_version_names_the_commit_as_the_daemon_does() {
    let daemon = started(&unconfigured());
    let status = json(&daemon, "status");
    let [version, commit] = ["version", "commit"].map(|key| status[key].as_str().unwrap());
    assert!(!commit.is_empty());
    assert_eq!(text(&daemon, &["--version"]), format!("nearpull {version} ({commit})\n"));
}

#[test]
fn completions_know_each_commands_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = unconfigured().program().args(["completions", shell]).finish().stdout;
        let script = String::from_utf8(script).unwrap();
        assert!(script.contains("doctor") && script.contains("dry-run"), "{shell}");
    }
}
