//! A cache that release 0.1.0 wrote opens whole.
//!
//! The directory `first_release` was written by that release's binary, and must never be written again by a later
//! one. It holds the public multi-platform `registry.test/team/app:v1`, the private `registry.test/team/private:v1`
//! that shares a layer with it, and the pinned `other.test:5000/team/pinned:v1`.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use nearpull_testkit::{
    Auth, Blob, Client, Daemon, Finish, MIB, Manifest, Registry, basic, eventually, media,
};
use serde_json::Value;

use crate::scene::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/daemon/first_release");
const OTHER_HOST: &str = "other.test:5000";
const PUBLIC: &str = "sha256:b4d0757dcd7fbae5314425bba0437778cf00f56f2d961ec43d3f612de7c4393f";
const PRIVATE: &str = "sha256:ba01ed8a0fc30387ffc2f4e3679188cbe44055ceced0037685075bb8008221bc";
const PINNED: &str = "sha256:b9bc9f5237c29f930130b0be93c3efe11b3a784cc7ecdd4d12fcab50c4162150";
const PRIVATE_LAYER: &str = "a layer of the private image\n";

/// Git keeps no modes, so this gives the files those that the release gave them.
fn restore(from: &Path, to: &Path) {
    let mode = if from.is_dir() {
        fs::create_dir(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            restore(&entry.path(), &to.join(entry.file_name()));
        }
        0o700
    } else {
        fs::copy(from, to).unwrap();
        if from.ancestors().nth(2).unwrap().ends_with("blobs") { 0o400 } else { 0o600 }
    };
    fs::set_permissions(to, Permissions::from_mode(mode)).unwrap();
}

fn upgraded(registry: &Registry) -> Daemon {
    let setup = nearpull(registry).registry(OTHER_HOST, registry).set("cache.max_size", "10MiB");
    restore(Path::new(FIXTURE), setup.cache_dir());
    setup.start()
}

/// Fetches a manifest and everything under it, checks each against its digest, and returns how many there were.
#[track_caller]
fn fetch_all(client: &Client, reference: &str, digest: &str) -> usize {
    let answer = client.manifest(reference).get();
    assert_eq!(Blob::of(answer.assert_status(200).body.clone()).digest(), digest);
    let manifest = answer.json();
    assert_eq!(manifest["mediaType"], answer.header("content-type"));
    let digests = |key: &str| -> Vec<String> {
        let entries = manifest[key].as_array().cloned().unwrap_or_else(|| vec![manifest[key].clone()]);
        entries.iter().filter_map(|entry| Some(entry["digest"].as_str()?.to_owned())).collect()
    };
    let blobs = [digests("config"), digests("layers")].concat();
    for digest in &blobs {
        let answer = client.path(&format!("blobs/{digest}")).get();
        assert_eq!(Blob::of(answer.assert_status(200).body.clone()).digest(), digest);
    }
    1 + blobs.len()
        + digests("manifests").iter().map(|digest| fetch_all(client, digest, digest)).sum::<usize>()
}

#[test]
fn its_public_images_are_served_with_the_registry_down_and_its_private_one_is_not() {
    let registry = Registry::start();
    registry.stop();
    let mut daemon = upgraded(&registry);

    for _ in ["at once", "after a restart"] {
        for reference in ["v1", PUBLIC] {
            assert_eq!(fetch_all(&app(&daemon), reference, PUBLIC), 5);
        }
        assert_eq!(fetch_all(&daemon.client(OTHER_HOST, "team/pinned"), "v1", PINNED), 3);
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
    let registry = Registry::start();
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
    registry.stop();
    assert_eq!(fetch_all(&daemon.client(OTHER_HOST, "team/pinned"), "v1", PINNED), 3);
}
