//! The cache of 0.1.0. It holds the public multi-platform `registry.test/team/app:v1`, the private
//! `registry.test/team/private:v1` that shares a layer with it, and the pinned `other.test:5000/team/pinned:v1`.

use std::{
    fs::{self},
    path::Path,
};

use nearpull_testkit::{Auth, Blob, Daemon, Finish, MIB, Manifest, Registry, When, basic, eventually, media};
use serde_json::Value;

use super::{fetch_all, restore};
use crate::scene::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/daemon/releases/0.1.0");
const OTHER_HOST: &str = "other.test:5000";
const PUBLIC: &str = "sha256:b4d0757dcd7fbae5314425bba0437778cf00f56f2d961ec43d3f612de7c4393f";
const PRIVATE: &str = "sha256:ba01ed8a0fc30387ffc2f4e3679188cbe44055ceced0037685075bb8008221bc";
const PINNED: &str = "sha256:b9bc9f5237c29f930130b0be93c3efe11b3a784cc7ecdd4d12fcab50c4162150";
const PRIVATE_LAYER: &str = "a layer of the private image\n";

fn upgraded(registry: &Registry) -> Daemon {
    let setup = nearpull(registry).registry(OTHER_HOST, registry).set("cache.max_size", "10MiB");
    restore(Path::new(FIXTURE), setup.cache_dir());
    setup.start()
}

/// A registry that still has the fixture's public images.
fn origin() -> Registry {
    let registry = Registry::start();
    for (host, repository, root) in [(HOST, APP, PUBLIC), (OTHER_HOST, "team/pinned", PINNED)] {
        let files = |kind: &str| {
            let hosts =
                fs::read_dir(Path::new(FIXTURE).join("v1").join(kind)).unwrap().map(|it| it.unwrap().path());
            let own = hosts.filter(|it| it.ends_with(HOST) == (host == HOST));
            Vec::from_iter(
                own.flat_map(|it| fs::read_dir(it).unwrap()).map(|it| fs::read(it.unwrap().path()).unwrap()),
            )
        };
        for blob in files("blobs").into_iter().filter(|it| it != PRIVATE_LAYER.as_bytes()) {
            registry.push_blob(repository, &Blob::of(blob));
        }
        for file in files("manifests").into_iter().map(|it| String::from_utf8(it).unwrap()) {
            let body = file.split_once('\n').unwrap().1;
            let media_type = serde_json::from_str::<Value>(body).unwrap()["mediaType"].clone();
            let manifest = Manifest::new(media_type.as_str().unwrap(), body);
            if manifest.digest() != PRIVATE {
                registry.push_manifest(repository, (manifest.digest() == root).then_some("v1"), &manifest);
            }
        }
    }
    registry
}

#[test]
fn its_images_are_served_in_an_outage_only_once_the_registry_has_confirmed_them() {
    let registry = origin();
    registry.stop();
    let mut daemon = upgraded(&registry);
    for reference in ["v1", PUBLIC] {
        app(&daemon).manifest(reference).get().assert_status(502);
    }

    registry.resume();
    eventually("the registry is asked again", || app(&daemon).manifest("v1").head().status == 200);
    assert_eq!(fetch_all(&app(&daemon), "v1", PUBLIC), 5);
    assert!(registry.bytes_sent() <= 3, "at most a byte a blob, to confirm it");
    assert!(registry.requests(When::manifests().method("GET")).is_empty());

    registry.stop();
    for _ in ["at once", "after a restart"] {
        for reference in ["v1", PUBLIC] {
            assert_eq!(fetch_all(&app(&daemon), reference, PUBLIC), 5);
        }
        for client in [daemon.client(HOST, "team/private"), app(&daemon)] {
            client.manifest(PRIVATE).get().assert_status(502);
            client.blob(&Blob::of(PRIVATE_LAYER)).get().assert_status(502);
        }
        daemon = daemon.restart();
    }
}

#[test]
fn its_private_image_is_not_downloaded_again() {
    let registry = Registry::with().auth(Auth::Basic).start();
    let stored = |kind: &str| Path::new(FIXTURE).join("v1").join(kind).join(HOST);
    for file in fs::read_dir(stored("blobs")).unwrap() {
        registry.push_blob("team/private", &Blob::of(fs::read(file.unwrap().path()).unwrap()));
    }
    let file = fs::read_to_string(stored("manifests").join(PRIVATE.replace(':', "-"))).unwrap();
    let manifest = Manifest::new(media::OCI_MANIFEST, file.split_once('\n').unwrap().1);
    registry.push_manifest("team/private", Some("v1"), &manifest);
    registry.set_user("alice", "right");
    registry.make_private("team/private", &["alice"]);
    let daemon = upgraded(&registry);
    let stranger = daemon.client(HOST, "team/private");

    assert_eq!(fetch_all(&stranger.presenting(&basic("alice", "right")), "v1", PRIVATE), 4);

    assert!(registry.bytes_sent() <= 3, "at most a byte a blob, to check alice");
    stranger.blob(&Blob::of(PRIVATE_LAYER)).get().assert_status(401);
}

#[test]
fn its_images_are_listed_and_its_pin_still_holds() {
    let registry = origin();
    let daemon = upgraded(&registry);
    let mut ls = daemon.setup.program();
    ls.args(["ls", "--json", "--cache-dir"]).arg(daemon.setup.cache_dir());
    eventually("the admin socket opens", || ls.finish().status.success());

    let images: Vec<Value> = serde_json::from_slice(&ls.finish().stdout).unwrap();

    let summary = |image: &Value| format!("{} {} {}", image["image"], image["complete"], image["pinned_by"]);
    let expected = [
        r#""other.test:5000/team/pinned:v1" true ["cli"]"#,
        r#""registry.test/team/app:v1" true []"#,
        r#""registry.test/team/private:v1" true []"#,
    ];
    assert_eq!(images.iter().map(summary).collect::<Vec<_>>(), expected);

    for _ in 0..12 {
        warm_blob(&daemon, &push_blob(&registry, MIB));
    }
    eventually("what is not pinned is evicted", || {
        !daemon.blob_file(HOST, &Blob::of(PRIVATE_LAYER)).exists()
    });
    registry.forget();
    assert_eq!(fetch_all(&daemon.client(OTHER_HOST, "team/pinned"), "v1", PINNED), 3);
    assert!(registry.bytes_sent() <= 2, "at most a byte a blob, to confirm it");
}
