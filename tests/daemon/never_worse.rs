//! Registries and sources with which a direct pull succeeds, and a careless proxy would fail or crawl.

use std::time::Duration;

use nearpull_testkit::{
    Auth, Bucket, BucketFault, Fault, Finish, Image, KIB, MIB, Manifest, Registry, When, eventually, media,
};
use serde_json::json;

use crate::scene::*;

#[test]
fn a_split_layer_is_finished_by_its_first_response_once_no_new_request_is_accepted() {
    for status in [401, 403, 503] {
        let registry = distant_registry();
        let blob = push_blob(&registry, 12 * MIB);
        // The first response and the first two ranges are the last to be answered.

        let answered = std::sync::atomic::AtomicUsize::new(0);
        let door = move |_: &_, _: &_| {
            (answered.fetch_add(1, std::sync::atomic::Ordering::Relaxed) >= 3).then(|| Fault::status(status))
        };
        registry.always(When::blobs(), Fault::choose(door));

        app(&with_ranges(&registry).start()).blob(&blob).get().assert_is(&blob);
    }
}

#[test]
fn a_silent_response_is_kept_while_new_ones_are_tried() {
    let (registry, blob) = registry_with_blob(MIB);
    registry.always(When::blobs(), Fault::LateBody(Duration::from_secs(2)));
    let daemon = nearpull(&registry).set("upstream.stall_timeout", "200ms").start();

    app(&daemon).blob(&blob).get().assert_is(&blob);
}

#[test]
fn a_sender_that_writes_in_bursts_gets_more_connections_and_pulls_says_how_many() {
    let registry = Registry::with().connection_rate(4 * MIB).bursts(512 * KIB).start();
    let image = push_image(&registry, &[32 * MIB]);
    let daemon = with_ranges(&registry).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert!(registry.most_transfers() > 2);
    eventually("the pull's record counts the connections", || {
        let mut pulls = daemon.setup.program();
        let output = pulls.args(["pulls", "--json", "--cache-dir"]).arg(daemon.setup.cache_dir()).finish();
        String::from_utf8_lossy(&output.stdout).contains("connections_limited_by")
    });
}

#[test]
fn a_slow_bucket_is_left_for_a_faster_registry_and_not_for_a_slower_one() {
    for (bucket_rate, registry_rate, is_left) in [(64 * KIB, 100 * MIB, true), (MIB, 64 * KIB, false)] {
        let (registry, bucket) = (Registry::start(), Bucket::start());
        let image = push_image(&registry, &[if is_left { 16 * MIB } else { 4 * MIB }]);
        let mut first = nearpull(&registry).bucket(&bucket).start();
        app(&first).pull("v1", &image).unwrap();
        first.stop();
        registry.forget();
        registry.if_asked(When::blobs(), Fault::Throttle(registry_rate));
        bucket.script(move |_| Some(BucketFault::Rate(bucket_rate)));

        let daemon = nearpull(&registry).bucket(&bucket).start();
        app(&daemon).pull("v1", &image).unwrap();

        assert_eq!(daemon.log().contains("leaving a slow source"), is_left);
        assert_eq!(registry.bytes_sent() > MIB, is_left);
    }
}

#[test]
fn warming_stores_every_entry_for_the_platform_and_takes_no_variant_for_the_baseline() {
    let (registry, images) = (Registry::start(), [(); 2].map(|()| Image::new(&[KIB])));
    let host = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
    for (tag, variant) in [("both", None), ("variant", Some("v9"))] {
        let entries = images.each_ref().map(|image| {
            registry.push(APP, "part", image);
            let mut entry = image.manifest.descriptor();
            entry["platform"] = json!({ "os": "linux", "architecture": host, "variant": variant });
            entry
        });
        let index = json!({ "schemaVersion": 2, "mediaType": media::OCI_INDEX, "manifests": entries });
        registry.push_manifest(APP, Some(tag), &Manifest::new(media::OCI_INDEX, index));
    }
    let daemon = nearpull(&registry).start();
    let warm = |tag: &str| {
        daemon
            .setup
            .program()
            .args(["warm", &format!("{HOST}/{APP}:{tag}"), "--cache-dir"])
            .arg(daemon.setup.cache_dir())
            .finish()
    };
    eventually("the image is warmed", || warm("both").status.success());

    daemon.wait_until_stored(HOST, images.iter().flat_map(Image::blobs));
    assert!(String::from_utf8_lossy(&warm("variant").stderr).contains("not built for"));
}

#[test]
fn a_caller_that_is_not_containerd_is_never_sent_to_nearpulls_own_realm() {
    let registry = Registry::with().auth(Auth::Basic).start();
    let image = push_image(&registry, &[KIB]);
    let daemon = nearpull(&registry).set("keep.images", [format!("{HOST}/{APP}")]).start();
    warm_image(&daemon, &image);
    registry.make_private(APP, &[]);

    assert_eq!(app(&daemon).manifest("v1").get().assert_status(200).cache_status(), STALE);
    let asked = app(&daemon).manifest("v1").header("user-agent", "containerd/2.1.9").get();
    assert!(asked.assert_status(401).header("www-authenticate").contains("/login"));
}
