//! One false claim or one burst of requests does not spoil the cache for everyone else.

use std::{io::Write, time::Duration};

use nearpull_testkit::{
    Blob, Call, Connection, Daemon, Fault, Gate, Image, KIB, MIB, Manifest, Registry, When, media,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::scene::*;

/// A cache of 16 MiB that holds ten blobs of 1 MiB.
fn well_filled(registry: &Registry) -> (Daemon, [Blob; 10]) {
    let daemon = nearpull(registry).set("cache.max_size", "16MiB").start();
    let blobs = [(); 10].map(|()| push_blob(registry, MIB));
    blobs.iter().for_each(|blob| warm_blob(&daemon, blob));
    (daemon, blobs)
}

#[track_caller]
fn assert_still_cached(daemon: &Daemon, blobs: &[Blob]) {
    let kept = blobs.iter().filter(|blob| daemon.blob_file(HOST, blob).exists()).count();
    assert_eq!(kept, blobs.len(), "blobs were evicted");
}

#[test]
fn a_size_that_a_manifest_only_claims_evicts_nothing() {
    let (registry, image) = registry_with_image(&[KIB, KIB]);
    let mut manifest: Value = serde_json::from_slice(&image.manifest.content.bytes()).unwrap();
    manifest["layers"][1]["size"] = (15 * MIB).into();
    registry.push_manifest(APP, Some("false"), &Manifest::new(media::OCI_MANIFEST, manifest));
    let (daemon, cached) = well_filled(&registry);

    app(&daemon).manifest("false").get().assert_status(200);
    app(&daemon).blob(&image.layers[0]).get().assert_is(&image.layers[0]);
    drop(app(&daemon).blob(&image.layers[1]).try_send("GET"));

    registry.wait_until_quiet(Duration::from_millis(500));
    assert_still_cached(&daemon, &cached);
}

#[test]
fn a_length_that_a_response_only_claims_evicts_nothing() {
    let (registry, large) = registry_with_blob(15 * MIB);
    let (daemon, cached) = well_filled(&registry);
    registry.always(When::blob(&large), Fault::HoldAt(KIB, Gate::closed()));

    let mut response = app(&daemon).blob(&large).open();
    response.verify_to(&large, KIB).unwrap();

    registry.wait_until_quiet(Duration::from_millis(500));
    assert_still_cached(&daemon, &cached);
}

#[test]
fn two_thousand_cold_manifests_at_once_are_all_served() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let (registry, gate) = (Registry::start(), Gate::closed());
    let manifests: Vec<_> = (0..2000).map(|_| Image::new(&[8]).manifest).collect();
    manifests.iter().for_each(|manifest| registry.push_manifest(APP, None, manifest));
    registry.always(When::manifests(), Fault::Hold(gate.clone()));
    let daemon = with_ranges(&registry).set("limits.idle_timeout", NEVER).start();

    let ask = |manifest: &Manifest| {
        let (connection, digest) = (Connection::open(daemon.address()).unwrap(), manifest.digest());
        let request = format!("GET /v2/{APP}/manifests/{digest}?ns={HOST} HTTP/1.1\r\nhost: a\r\n\r\n");
        connection.socket().write_all(request.as_bytes()).unwrap();
        connection
    };
    let connections: Vec<_> = manifests.iter().map(ask).collect();
    // Connections are accepted in order, so this is answered after the others have arrived.
    Call::new(daemon.address(), "/v2/").get().assert_status(200);
    gate.open();

    let statuses = connections.into_iter().map(|connection| connection.receive("GET").unwrap().status);
    assert_eq!(statuses.filter(|status| *status != 200).count(), 0, "requests were turned away");
}
