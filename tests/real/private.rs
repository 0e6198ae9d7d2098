//! containerd brings the pod's login, and nearpull has none.

use nearpull_testkit::{
    Auth, Authority, Bucket, Fault, Gate, Image, KIB, MIB, Registry, When, eventually,
    real::{Containerd, Distribution, Sandbox, Skopeo},
};

use crate::{APP, HOST, IMAGE, NOWHERE, containerd_behind, nearpull};

const LOGIN: &str = "alice:secret-of-alice";
/// [`LOGIN`], hashed with bcrypt.
const HTPASSWD: &str = "alice:$2b$04$abcdefghijklmnopqrstuu7VURq7gAC8W5fcYfttJIo8N1fHcTII.";

fn private_registry(sandbox: &Sandbox, authority: &Authority) -> (Distribution, Image) {
    let (registry, image) =
        (Distribution::private(sandbox, authority, HTPASSWD), Image::unpackable(&[6 * MIB, KIB]));
    Skopeo::new(sandbox).push(&image, &registry, "team/app:v1", &["--dest-creds", LOGIN]);
    (registry, image)
}

#[test]
fn a_private_image_is_pulled_twice_downloaded_once_and_refused_without_its_login() {
    let (sandbox, authority) = (Sandbox::enter(), Authority::generate());
    let (registry, image) = private_registry(&sandbox, &authority);
    let daemon = nearpull(&registry.url()).set_for(HOST, "ca_files", [authority.file()]).start();

    for _ in 0..2 {
        containerd_behind(&sandbox, &daemon).pull(IMAGE, &["--user", LOGIN]).unwrap();
    }

    let stranger = containerd_behind(&sandbox, &daemon);
    for reference in [IMAGE, &format!("{HOST}/{APP}@{}", image.digest())] {
        for login in [&[][..], &["--user", "alice:wrong"]] {
            stranger.pull(reference, login).unwrap_err();
        }
    }
    assert!(!stranger.images().contains(image.digest()));
    for blob in image.blobs() {
        daemon.client(HOST, APP).blob(blob).get().assert_status(401);
        eventually("the access log is written", || registry.bytes_sent(blob) >= blob.size());
        assert!(registry.bytes_sent(blob) <= blob.size() + 1, "{blob:?}");
    }
}

#[test]
fn a_kept_image_that_the_registry_has_deleted_starts_in_a_new_cluster_with_the_right_login() {
    let (sandbox, authority) = (Sandbox::enter(), Authority::generate());
    let ((registry, image), bucket) = (private_registry(&sandbox, &authority), Bucket::start());
    let node = || {
        let setup = nearpull(&registry.url()).set_for(HOST, "ca_files", [authority.file()]).bucket(&bucket);
        setup.set("bucket.private", true).set("keep.images", [HOST]).set("keep.private", true).start()
    };
    let first = node();
    containerd_behind(&sandbox, &first).pull(IMAGE, &["--user", LOGIN]).unwrap();
    bucket.wait_for_tag(&format!("{HOST}/{APP}"), "v1", image.digest());
    eventually("the verifier is in the bucket", || !bucket.keys("verifiers/").is_empty());
    std::fs::remove_dir_all(registry.dir().join("docker")).unwrap();

    let daemon = node();
    let containerd = containerd_behind(&sandbox, &daemon);

    for wrong in [&[][..], &["--user", "alice:wrong"]] {
        containerd.pull(IMAGE, wrong).unwrap_err();
    }
    containerd.pull(IMAGE, &["--user", LOGIN]).unwrap();
}

/// containers/image gives a mirror no pod's login, so CRI-O needs the node's.
#[test]
fn skopeo_reads_a_private_image_only_with_share_private() {
    let (sandbox, authority) = (Sandbox::enter(), Authority::generate());
    let (registry, image) = private_registry(&sandbox, &authority);
    let setup = nearpull(&registry.url()).set_for(HOST, "ca_files", [authority.file()]);
    let (user, password) = LOGIN.split_once(':').unwrap();
    let file = setup.write("password", password);
    let setup = setup.set_for(HOST, "username", user).set_for(HOST, "password_file", file);

    for shared in [true, false] {
        let daemon = setup.clone().set_for(HOST, "share_private", shared).start();
        let pulled = Skopeo::new(&sandbox).pull(&format!("{}/{IMAGE}", daemon.address()), &image);
        assert_eq!(pulled.is_ok(), shared, "{pulled:?}");
    }
}

/// Pulls a private image whose token and signed URL expire halfway through its layer.
fn pull_past_expiry(containerd: &Containerd, may_fall_back: bool) -> (Registry, Image) {
    let (registry, image) =
        (Registry::with().auth(Auth::Bearer).cdn().start(), Image::unpackable(&[32 * MIB]));
    let (user, password) = LOGIN.split_once(':').unwrap();
    registry.push(APP, "v1", &image);
    registry.set_user(user, password);
    registry.make_private(APP, &[user]);
    let (layer, gate) = (When::blob(&image.layers[0]), Gate::closed());
    registry.always(layer.clone(), Fault::HoldAt(16 * MIB + KIB, gate.clone()));
    registry.once(layer, Fault::CutAt(16 * MIB + 2 * KIB));
    let daemon = nearpull(&registry.url()).set("upstream.stall_timeout", "1m").start();
    containerd.route(
        HOST,
        Some(daemon.address()),
        &if may_fall_back { registry.url() } else { NOWHERE.into() },
    );

    std::thread::scope(|scope| {
        let pull = scope.spawn(|| containerd.pull(IMAGE, &["--user", LOGIN]));
        eventually("half the layer is sent", || registry.bytes_sent() >= 16 * MIB + KIB);
        registry.expire_tokens();
        registry.expire_signed_urls();
        gate.open();
        pull.join().unwrap().unwrap();
    });

    let logins = registry.requests(When::tokens()).into_iter().filter(|login| login.user.is_some());
    assert!(logins.count() >= 2, "containerd got a new token");
    (registry, image)
}

#[test]
fn a_pull_outlives_its_token_and_signed_url_and_nothing_is_downloaded_twice() {
    let sandbox = Sandbox::enter();
    let containerd = Containerd::start_newest(&sandbox, &std::env::temp_dir(), "");

    let (registry, image) = pull_past_expiry(&containerd, false);

    assert!(registry.bytes_sent() <= image.size() + 4, "{} of {} bytes", registry.bytes_sent(), image.size());
}

/// containerd 1.6.20 gives up on a host that refuses its token, and resumes at the registry.
#[test]
fn it_completes_too_with_a_containerd_that_renews_no_token() {
    pull_past_expiry(&Containerd::start(&Sandbox::enter()), true);
}
