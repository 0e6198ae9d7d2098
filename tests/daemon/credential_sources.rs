//! Where the node's logins come from. With `share_private`, a private pull works only if one was found.

use std::{fs, process::Command};

use nearpull_testkit::{Daemon, Image, KIB, Registry, Setup, When, basic, eventually};
use serde_json::{Value, json};

use crate::scene::*;

fn with_docker_config(registry: &Registry, config: &Value) -> Setup {
    let setup = nearpull(registry).set_for(HOST, "share_private", true);
    let file = setup.write("docker/config.json", format!("\u{feff}{config:#}\n").replace('\n', "\r\n"));
    let path = format!("{}:/usr/bin:/bin", setup.dir().join("bin").display());
    setup.set("credentials.docker_configs", [file]).env("PATH", path)
}

/// Copied by another process: a program that this one had open could be busy in a child between fork and exec.
fn install(setup: &Setup, name: &str, script: &str) {
    let source = setup.write("script", format!("#!/bin/sh\ncd '{}'\n{script}\n", setup.dir().display()));
    let target = setup.dir().join("bin").join(name);
    assert!(Command::new("install").arg("-D").args([source, target]).status().unwrap().success());
}

fn read(daemon: &Daemon, name: &str) -> String {
    fs::read_to_string(daemon.setup.dir().join(name)).unwrap_or_default()
}

#[test]
fn a_docker_config_holds_a_login_in_any_of_its_forms() {
    let auth = basic("robot", &password("robot")).replace("Basic ", "");
    for (key, entry) in [
        (HOST.into(), json!({ "auth": auth })),
        (format!("https://{HOST}/v1/"), json!({ "username": "robot", "password": password("robot") })),
        (HOST.to_uppercase(), json!({ "identitytoken": password("robot") })),
    ] {
        let registry = hub();
        let image = push_private_image(&registry);
        let config = json!({ "auths": { key: entry, "other.test": { "auth": "eDp5" } } });
        let daemon = with_docker_config(&registry, &config).start();

        app(&daemon).pull("v1", &image).unwrap_or_else(|error| panic!("{config}: {error}"));
    }
}

#[test]
fn a_docker_config_that_appears_later_is_read() {
    let registry = hub();
    let image = push_private_image(&registry);
    let daemon = with_docker_config(&registry, &json!({})).start();
    app(&daemon).manifest("v1").get().assert_status(401);

    let config = json!({ "auths": { HOST: { "username": "robot", "password": password("robot") } } });
    daemon.setup.write("docker/config.json", config.to_string());

    eventually("the login is used", || app(&daemon).pull("v1", &image).is_ok());
}

#[test]
fn a_credential_helper_is_asked_once_for_many_requests() {
    for (config, user) in [
        (json!({ "credHelpers": { HOST: "vault" }, "credsStore": "absent" }), "robot"),
        (json!({ "credsStore": "vault" }), "<token>"),
    ] {
        let registry = hub();
        let image = push_private_image(&registry);
        let setup = with_docker_config(&registry, &config);
        let login = json!({ "Username": user, "Secret": password("robot") });
        install(&setup, "docker-credential-vault", &format!("echo \"$1 $(cat)\" >>calls; echo '{login}'"));
        let daemon = setup.start();

        for _ in 0..3 {
            app(&daemon).pull("v1", &image).unwrap();
        }

        assert_eq!(read(&daemon, "calls"), format!("get {HOST}\n"));
    }
}

#[test]
fn a_kubelet_credential_provider_is_run_as_the_kubelet_runs_it() {
    let (registry, unmatched) = (hub(), hub());
    let (image, public) = (push_private_image(&registry), push_image(&unmatched, &[KIB]));
    let setup = nearpull(&registry).registry("a.b.test", &unmatched).set_for(HOST, "share_private", true);
    let config = "
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
  - name: cloud
    apiVersion: credentialprovider.kubelet.k8s.io/v1
    matchImages: ['*.test']
    defaultCacheDuration: 12h
    args: [get-credentials]
    env:
      - {name: PROFILE, value: nodes}
";
    let response = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "kind": "CredentialProviderResponse",
        "cacheKeyType": "Registry",
        "auth": { "*.test": { "username": "robot", "password": password("robot") } },
    });
    install(
        &setup,
        "cloud",
        &format!("cat >request; echo \"$1 $PROFILE $REGION\" >>calls; echo '{response}'"),
    );
    let (config, programs) = (setup.write("providers.yaml", config), setup.dir().join("bin"));
    let setup =
        setup.set("credentials.provider_config", config).set("credentials.provider_bin_dir", programs);
    let daemon = setup.env("REGION", "north").start();

    for _ in 0..3 {
        app(&daemon).pull("v1", &image).unwrap();
        daemon.client("a.b.test", APP).pull("v1", &public).unwrap();
    }

    assert_eq!(read(&daemon, "calls"), "get-credentials nodes north\n");
    let request: Value = serde_json::from_str(&read(&daemon, "request")).unwrap();
    assert_eq!(request["kind"], "CredentialProviderRequest");
    assert_eq!(request["image"], format!("{HOST}/{APP}"));
    assert!(unmatched.requests(When::tokens()).iter().all(|login| login.authorization().is_none()));
}

#[test]
fn a_helper_that_hangs_fails_or_prints_nonsense_fails_no_public_pull() {
    // The one that hangs ends with the test's directory, so that it outlives nothing.
    for script in ["while [ -e script ]; do sleep 1; done", "exit 1", "echo nonsense", "exec yes"] {
        let (registry, public) = (hub(), Image::new(&[KIB]));
        let private = push_private_image(&registry);
        registry.push("public", "v1", &public);
        let setup = with_docker_config(&registry, &json!({ "credsStore": "broken" }));
        install(&setup, "docker-credential-broken", script);
        let daemon = setup.start();

        daemon.client(HOST, "public").pull("v1", &public).unwrap();
        app_as(&daemon, "alice").pull("v1", &private).unwrap();
    }
}
