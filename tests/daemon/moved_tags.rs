//! A stale answer is for when the registry has said nothing. Once it has named a new digest, the old one is wrong.

use std::time::Duration;

use nearpull_testkit::{Daemon, Fault, Image, KIB, Registry, Reply, When, in_parallel};

use crate::scene::*;

/// The proxy has cached the first image, and `v1` now names the second. Its `stale_after` is the default, 2 s.
fn moved_tag() -> (Registry, Daemon, Image, Image) {
    let (registry, old) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).set("upstream.stale_after", "2s").start();
    warm_image(&daemon, &old);
    let new = push_image(&registry, &[KIB]);
    (registry, daemon, old, new)
}

#[test]
fn a_moved_tag_is_not_served_stale_while_its_manifest_is_slow_to_come() {
    let (registry, daemon, _, new) = moved_tag();
    registry.always(When::manifests().method("GET"), Fault::Delay(Duration::from_secs(3)));

    let answers = in_parallel(2, |index| app(&daemon).manifest("v1").send(["HEAD", "GET"][index]));

    assert_eq!(answers[0].header("docker-content-digest"), new.digest(), "{:?}", answers[0]);
    answers[1].assert_is(&new.manifest.content);
}

#[test]
fn a_moved_tag_is_not_served_stale_when_its_manifest_cannot_be_had() {
    let spent_quota =
        Fault::reply(Reply::error(429, "TOOMANYREQUESTS").header("ratelimit-remaining", "0;w=21600"));
    let faults = [Fault::status(503), Fault::Close, spent_quota];
    in_parallel(faults.len(), |index| {
        let (registry, daemon, old, _) = moved_tag();
        registry.always(When::manifests().method("GET"), faults[index].clone());

        for method in ["HEAD", "GET"] {
            let answer = app(&daemon).manifest("v1").send(method);
            assert_ne!(answer.header("docker-content-digest"), old.digest(), "{method}: {answer:?}");
        }
    });
}
