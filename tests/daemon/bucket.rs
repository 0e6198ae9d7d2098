//! Images go into a bucket whole, and come out of it when every node and the registry are gone.

mod faults;
mod prune;

use nearpull_testkit::{
    Blob, Bucket, BucketFault, Client, Daemon, Fault, Finish, Gate, Image, KIB, MIB, Registry, Setup, When,
    eventually, in_parallel,
};

use crate::{
    cluster::Cluster,
    commands::{command, json, started},
    scene::*,
};

const NAME: &str = "registry.test/team/app";
const FROM_BUCKET: &str = "nearpull; fwd=miss; stored; detail=bucket";

fn node(registry: &Registry, bucket: &Bucket) -> Setup {
    nearpull(registry).bucket(bucket)
}

/// A node pulls the image, and is gone. It finishes its uploads before it exits.
#[track_caller]
fn fill(registry: &Registry, bucket: &Bucket, tag: &str, image: &Image) {
    let mut daemon = node(registry, bucket).start();
    app(&daemon).pull(tag, image).unwrap();
    assert!(daemon.stop().success());
    assert!(bucket.has_tag(NAME, tag, image.digest()), "{}", daemon.log());
    registry.forget();
    bucket.forget();
}

fn filled(layers: &[u64]) -> (Registry, Bucket, Image) {
    let ((registry, image), bucket) = (registry_with_image(layers), Bucket::start());
    fill(&registry, &bucket, "v1", &image);
    (registry, bucket, image)
}

/// As a runtime that has all of the image's layers but has never seen its config.
fn pull_config(daemon: &Daemon, image: &Image) {
    app(daemon).manifest("v1").get().assert_is(&image.manifest.content);
    app(daemon).blob(&image.config).get().assert_is(&image.config);
}

#[test]
fn a_new_node_takes_the_bytes_from_the_bucket_before_a_mirror_and_the_tag_from_the_registry() {
    let (registry, bucket, image) = filled(&[17 * MIB, KIB, 0]);
    let mirror = Registry::start();
    mirror.push(APP, "v1", &image);
    let mut daemon = with_mirror(node(&registry, &bucket), &mirror.url(), "").start();

    assert_eq!(app(&daemon).blob(&image.config).get().cache_status(), FROM_BUCKET);
    app(&daemon).pull("v1", &image).unwrap();
    let manifest = app(&daemon).manifest(image.digest()).get();

    assert_eq!(manifest.header("content-type"), image.manifest.media_type);
    assert_eq!((bucket.bytes_sent(), mirror.count(When::any())), (image.size(), 0));
    assert!(registry.bytes_sent() <= 4, "a byte a blob shows that the repository has it");
    assert_eq!(registry.count(When::manifests().method("GET")), 0);
    daemon.stop();
    assert_eq!(bucket.count(|it| it.method == "PUT" && !it.key.starts_with("uploads/")), 0);
}

#[test]
fn new_nodes_pull_by_tag_and_by_digest_however_the_registry_fails() {
    let (registry, bucket, image) = (hub(), Bucket::start(), Image::new(&[MIB, KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    fill(&registry, &bucket, "v1", &image);

    for fault in [Some(Fault::status(503)), Some(Fault::status(429)), Some(Fault::Hang), None] {
        match fault {
            Some(fault) => registry.always(When::any(), fault),
            None => registry.stop(),
        }
        for reference in ["v1", image.digest()] {
            let daemon = node(&registry, &bucket).set("upstream.stale_after", "200ms").start();
            app(&daemon).pull(reference, &image).unwrap();
            assert_eq!(app(&daemon).manifest("v1").head().cache_status(), STALE);
        }
    }
    let daemon = node(&registry, &bucket).start();
    daemon.client(HOST, "team/other").blob(&image.config).get().assert_status(502);
}

#[test]
fn layers_that_the_runtime_did_not_need_go_too() {
    let ((registry, image), bucket) = (registry_with_image(&[MIB, KIB]), Bucket::start());
    let daemon = node(&registry, &bucket).start();

    pull_config(&daemon, &image);

    bucket.wait_for_tag(NAME, "v1", image.digest());
    assert!(image.blobs().chain([&image.manifest.content]).all(|blob| bucket.has(blob)));
}

#[test]
fn an_image_that_is_only_inspected_is_not_downloaded() {
    let ((registry, image), bucket) = (registry_with_image(&[MIB]), Bucket::start());
    let mut daemon = node(&registry, &bucket).start();
    let tool = Client::new(daemon.address(), NAME);

    tool.manifest("v1").get().assert_is(&image.manifest.content);
    tool.blob(&image.config).get().assert_is(&image.config);
    daemon.stop();

    assert_eq!((registry.bytes_sent_of(&image.layers[0]), bucket.keys("")), (0, vec![]));
}

#[test]
fn what_is_warmed_and_what_was_cached_before_there_was_a_bucket_go_too() {
    let ((registry, cached), bucket) = (registry_with_image(&[2 * MIB]), Bucket::start());
    let warmed = Image::new(&[KIB]).multi_platform();
    registry.push(APP, "warmed", &warmed);
    let mut daemon = nearpull(&registry).start();
    warm_image(&daemon, &cached);
    daemon.stop();
    let daemon = started(&daemon.setup.clone().bucket(&bucket));

    app(&daemon).manifest("v1").head().assert_status(200);
    assert!(command(&daemon.setup, &["warm", &format!("{NAME}:warmed")]).finish().status.success());

    bucket.wait_for_tag(NAME, "v1", cached.digest());
    bucket.wait_for_tag(NAME, "warmed", warmed.digest());
    assert!(cached.blobs().chain(warmed.blobs()).all(|blob| bucket.has(blob)));
}

#[test]
fn a_tag_moves_only_once_its_new_image_is_whole() {
    let (registry, bucket, old) = filled(&[KIB]);
    let (new, gate) = (push_image(&registry, &[KIB]), Gate::closed());
    let (layer, held) = (new.layers[0].clone(), gate.clone());
    bucket.script(move |it| it.is_for("PUT", &layer).then(|| BucketFault::Hold(held.clone())));
    let daemon = node(&registry, &bucket).start();

    app(&daemon).pull("v1", &new).unwrap();
    gate.wait_for(1);
    assert!(bucket.has_tag(NAME, "v1", old.digest()));

    gate.open();
    bucket.wait_for_tag(NAME, "v1", new.digest());
}

#[test]
fn peers_upload_one_copy_and_their_successors_download_one() {
    let ((registry, image), bucket) = (registry_with_image(&[9 * MIB, MIB, KIB, KIB]), Bucket::start());
    let pull_on_new_nodes = || {
        let cluster = Cluster::of(4);
        let nodes = cluster.start_with(&registry, |setup| setup.bucket(&bucket));
        in_parallel(nodes.len(), |index| app(&nodes[index]).pull("v1", &image).unwrap());
        bucket.wait_for_tag(NAME, "v1", image.digest());
    };

    pull_on_new_nodes();
    assert_eq!(bucket.bytes_received(), image.size());

    registry.stop();
    pull_on_new_nodes();
    assert_eq!(bucket.bytes_sent(), image.size());
}

#[test]
fn a_private_image_goes_only_when_asked_and_no_credential_ever() {
    for private in [false, true] {
        let (registry, bucket) = (hub(), Bucket::start());
        let image = push_private_image(&registry);
        let setup = || with_node_login(node(&registry, &bucket)).set("bucket.private", private);
        let mut daemon = started(&setup());
        app_as(&daemon, "alice").pull("v1", &image).unwrap();
        assert!(command(&daemon.setup, &["warm", &format!("{NAME}:v1")]).finish().status.success());
        daemon.stop();
        if !private {
            assert_eq!(bucket.keys(""), [""; 0]);
            continue;
        }
        assert!(bucket.has_tag(NAME, "v1", image.digest()));
        let statements = bucket.keys("").into_iter().filter(|key| !key.starts_with("blobs/"));
        let written = format!("{:?}", Vec::from_iter(statements.map(|key| bucket.get(&key))));
        let sent = written + &format!("{:?}", bucket.requests());
        for secret in ["secret-of", "alice", "robot", "Bearer", "Basic"] {
            assert!(!sent.contains(secret), "{secret}");
        }

        let daemon = setup().start();
        for client in [app(&daemon), app_as(&daemon, "mallory")] {
            assert!(client.pull("v1", &image).is_err() && client.blob(&image.layers[0]).get().status == 401);
        }
        registry.forget();
        app_as(&daemon, "bob").pull("v1", &image).unwrap();
        assert!(registry.bytes_sent() <= 2);

        registry.stop();
        let daemon = setup().start();
        assert!(app_as(&daemon, "bob").pull("v1", &image).is_err());
        assert_ne!(app(&daemon).blob(&image.layers[0]).get().status, 200);
        // No node has recorded a login for it.
        let keeping = setup().set("keep.images", [NAME]).set("keep.private", true).start();
        assert!(
            app(&keeping).pull("v1", &image).is_err() && app_as(&keeping, "bob").pull("v1", &image).is_err()
        );
    }
}

#[test]
fn a_public_image_goes_too_where_pods_pull_it_with_their_own_credentials() {
    let (registry, bucket, image) = (hub(), Bucket::start(), Image::new(&[KIB]).multi_platform());
    registry.set_user("alice", &password("alice"));
    registry.push(APP, "v1", &image);
    let daemon = node(&registry, &bucket).set_for(HOST, "challenge_first", true).start();

    app_as(&daemon, "alice").pull("v1", &image).unwrap();

    bucket.wait_for_tag(NAME, "v1", image.digest());
    registry.stop();
    app(&node(&registry, &bucket).start()).pull("v1", &image).unwrap();
}

#[test]
fn what_the_registry_has_since_refused_one_node_is_not_served_to_later_ones() {
    for status in [401, 403, 404] {
        let (registry, bucket, image) = filled(&[KIB]);
        registry.always(When::any(), Fault::status(status));
        let mut daemon = node(&registry, &bucket).start();
        app(&daemon).manifest("v1").head().assert_status(status);
        daemon.stop();

        registry.stop();
        assert!(app(&node(&registry, &bucket).start()).pull("v1", &image).is_err(), "after {status}");

        registry.behave();
        registry.resume();
        fill(&registry, &bucket, "v1", &image);
        registry.stop();
        app(&node(&registry, &bucket).start()).pull("v1", &image).unwrap();
    }
}

#[test]
fn a_kept_image_comes_from_the_bucket_after_its_deletion_until_it_is_removed() {
    let (registry, bucket, image) = filled(&[KIB]);
    let other = Image::of(vec![image.layers[0].clone(), Blob::generate(KIB)]);
    registry.push(APP, "other", &other);
    fill(&registry, &bucket, "other", &other);
    registry.always(When::any(), Fault::status(404));
    let keeping = || started(&node(&registry, &bucket).set("keep.images", [NAME]));
    let daemon = keeping();
    app(&daemon).pull("v1", &image).unwrap();

    eventually("its uploads have ended", || json(&daemon, "status")["bucket"]["waiting"] == 0);
    let removed = command(&daemon.setup, &["rm", "--everywhere", &format!("{NAME}:v1")]).finish();

    assert!(removed.status.success(), "{removed:?}");
    assert!(!bucket.has(&image.config) && !bucket.has(&image.manifest.content));
    assert!(app(&keeping()).pull("v1", &image).is_err());
    app(&keeping()).pull("other", &other).unwrap();
}

#[test]
fn a_large_layer_is_read_in_parallel_ranges() {
    let (registry, bucket, image) = filled(&[32 * MIB]);
    bucket.script(|_| Some(BucketFault::Rate(2 * MIB)));
    let daemon = with_ranges(&registry).bucket(&bucket).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert!(bucket.count(|it| it.is_for("GET", &image.layers[0]) && it.headers.get("range").is_some()) > 1);
    assert!(registry.bytes_sent() <= 2);
}

#[test]
fn no_range_that_a_client_asks_for_is_held_against_the_bucket() {
    let (registry, bucket, image) = filled(&[64 * KIB]);
    let (daemon, layer) = (started(&node(&registry, &bucket)), &image.layers[0]);
    let get = |range| app(&daemon).blob(layer).range(range).get();

    assert_eq!(get("70000-").status, 416);
    assert_eq!(get("9999999999999999999-").status, 416);
    assert_eq!(get("-10").body, layer.slice(65526..65536));
    assert_eq!(get("65000-9999999999999999999").body, layer.slice(65000..65536));
    let parts = get("0-9,100-109").parts().into_iter().map(|part| part.1);
    assert_eq!(Vec::from_iter(parts), [layer.slice(0..10), layer.slice(100..110)]);

    assert_eq!(app(&daemon).blob(layer).get().cache_status(), FROM_BUCKET);
}
