//! A private image is fetched ahead in three ways, and none of them opens it to anybody.

use nearpull_admin::{
    FailureKind, LayerReader, PrefetchAccess,
    PrefetchKind::{Bound, Guess},
};
use nearpull_testkit::{Bucket, Daemon, Fault, Gate, Image, KIB, MIB, When, eventually};
use nearpull_upstream::Login;

use crate::{cluster::Cluster, prefetch::Prefetch, scene::*};

fn secret(user: &str, password: &str) -> PrefetchAccess {
    PrefetchAccess::Secret(Login::wrap(Some(&Login::Password {
        username: user.into(),
        password: password.into(),
    })))
}

/// Its bytes can be staged, and can neither be committed nor pulled without a login.
#[track_caller]
fn assert_fetches_for_staging_alone(daemon: &Daemon, prefetch: &Prefetch, image: &Image) {
    prefetch.all().unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
    assert!(!prefetch.describe().unwrap().anonymous);
    assert_eq!(prefetch.stream(LayerReader::Staging, &image.layers[0]), Ok(64 << 10));
    assert_eq!(
        prefetch.stream(LayerReader::Prefetch, &image.layers[0]).unwrap_err().kind,
        FailureKind::Denied
    );
    for client in [app(daemon), app_as(daemon, "mallory")] {
        assert!(client.pull("v1", image).is_err() && client.pull(image.digest(), image).is_err());
    }
}

#[test]
fn the_nodes_credentials_open_it_to_staging_and_only_with_share_private_to_the_runtime() {
    let registry = hub();
    let image = push_private_image(&registry);
    for kind in [Bound, Guess] {
        let daemon = with_node_login(nearpull(&registry)).start();
        assert_fetches_for_staging_alone(&daemon, &Prefetch::new(&daemon, kind, "v1"), &image);

        let daemon = with_node_login(nearpull(&registry)).set_for(HOST, "share_private", true).start();
        let prefetch = Prefetch::new(&daemon, kind, "v1");
        assert!(prefetch.describe().unwrap().anonymous);
        assert_eq!(prefetch.stream(LayerReader::Prefetch, &image.layers[0]), Ok(64 << 10));
    }
}

#[test]
fn a_pods_secret_opens_it_to_staging_and_a_wrong_one_is_tried_once() {
    let registry = hub();
    let image = push_private_image(&registry);
    let daemon = nearpull(&registry).start();
    let with = |access| Prefetch::new(&daemon, Bound, "v1").with(access);
    assert_eq!(with(PrefetchAccess::Node).err().unwrap().kind, FailureKind::NeedsLogin);

    for _ in 0..5 {
        assert_eq!(with(secret("alice", "wrong")).err().unwrap().kind, FailureKind::NeedsLogin);
    }
    assert_eq!(registry.requests(When::tokens()).iter().filter(|it| it.authorization().is_some()).count(), 1);

    assert_fetches_for_staging_alone(&daemon, &with(secret("alice", &password("alice"))).unwrap(), &image);
    assert!(!daemon.log().contains(&password("alice")));
}

#[test]
fn a_peer_or_the_bucket_supplies_it_on_a_hint_which_leaves_no_record() {
    for (from_bucket, is_shared) in [(false, true), (true, true), (false, false), (true, false)] {
        let (registry, cluster, bucket) = (hub(), Cluster::of(2), Bucket::start());
        let image = push_private_image(&registry);
        let setup = |node, is_shared: bool| match from_bucket {
            true => nearpull(&registry).bucket(&bucket).set("bucket.private", is_shared),
            false => cluster.node(node, &registry).set("peers.private", is_shared),
        };
        let (mut first, daemon) = (setup(0, true).start(), setup(1, is_shared).start());
        app_as(&first, "alice").pull("v1", &image).unwrap();
        first.wait_until_stored(HOST, image.blobs());
        if from_bucket {
            assert!(first.stop().success())
        } else {
            crate::cluster::wait_for_peers(&daemon, 2)
        }
        registry.forget();

        let hinted = Prefetch::new(&daemon, Guess, "v1").with(PrefetchAccess::Hint);

        if !is_shared {
            assert_eq!(hinted.err().unwrap().kind, FailureKind::Denied);
            let mut by_digest = Prefetch::new(&daemon, Guess, "v1");
            by_digest.request.image = format!("{HOST}/{APP}@{}", image.digest()).parse().unwrap();
            by_digest.request.access = PrefetchAccess::Hint;
            assert!(by_digest.all().is_err());
            continue;
        }
        let hinted = hinted.unwrap();
        hinted.all().unwrap();
        assert_eq!(registry.count(When::any()), 0);
        for records in ["tags", "statements", "manifest-links", "blob-links"] {
            assert!(daemon.files(&format!("v1/{records}")).is_empty(), "{records}");
        }
        assert_fetches_for_staging_alone(&daemon, &hinted, &image);
        app_as(&daemon, "bob").pull("v1", &image).unwrap();
        assert!(registry.bytes_sent_of(&image.layers[0]) <= 1);
    }
}

#[test]
fn a_download_that_a_hint_has_started_vouches_for_no_repository() {
    let (registry, cluster, gate) = (hub(), Cluster::of(2), Gate::closed());
    push_private_image(&registry);
    let (image, own) = (push_image(&registry, &[4 * MIB]), Image::new(&[KIB]));
    registry.push("mallory/app", "v1", &own);
    registry.make_private("mallory/app", &["robot"]);
    registry.always(When::blob(&image.layers[0]), Fault::HoldAt(MIB, gate.clone()));
    let nodes = cluster.start_with(&registry, |setup| {
        with_node_login(setup).set_for(HOST, "share_private", ["registry.test/mallory/*"])
    });
    let mallory = nodes[1].client(HOST, "mallory/app");
    mallory.pull("v1", &own).unwrap();
    let mut hinted = Prefetch::new(&nodes[1], Bound, "v1");
    hinted.request.image = format!("{HOST}/mallory/app@{}", image.digest()).parse().unwrap();
    hinted.request.access = PrefetchAccess::Hint;

    std::thread::scope(|scope| {
        scope.spawn(|| app_as(&nodes[0], "alice").pull("v1", &image).unwrap());
        gate.wait_for(1);
        scope.spawn(|| hinted.all().unwrap());
        eventually("the hint's download has begun", || {
            nodes[1].files("v1/staging").iter().any(|it| it.metadata().is_ok_and(|it| it.len() > KIB))
        });
        let status = mallory.blob(&image.layers[0]).open().status;
        gate.open();
        assert_eq!(status, 404);
    });
    mallory.blob(&image.layers[0]).get().assert_status(404);
}
