//! Extra connections are earned, and a refusal of one costs no client its own.

use std::time::Duration;

use nearpull_testkit::{Excess, Fault, Gate, Image, KIB, MIB, Registry, Reply, Runtime, When, in_parallel};

use crate::scene::*;

/// Each connection is capped, which is when more of them pay.
fn limited(transfers: usize, excess: Excess) -> Registry {
    Registry::with().connection_rate(4 * MIB).transfer_limit(transfers, excess).start()
}

/// The client takes three layers at a time and retries nothing, so direct it is never refused.
#[test]
fn a_pull_that_fits_the_registrys_limit_succeeds_however_it_refuses_more() {
    let ways = [
        (4, Excess::RetryAfter(3600)),
        (3, Excess::RetryAfter(3600)),
        (4, Excess::Status(429)),
        (3, Excess::Status(503)),
        (4, Excess::Status(403)),
        (4, Excess::Close),
        (3, Excess::Queue),
    ];
    in_parallel(ways.len(), |index| {
        let registry = limited(ways[index].0, ways[index].1);
        let image = push_image(&registry, &[6 * MIB; 6]);
        let daemon = with_ranges(&registry).start();

        app(&daemon).pull("v1", &image).unwrap_or_else(|error| panic!("{:?}: {error}", ways[index]));

        assert!(
            registry.bytes_sent() <= image.size() * 11 / 10,
            "{:?}: {}",
            ways[index],
            registry.bytes_sent()
        );
    });
}

/// Direct, the third layer is refused, and gets its turn after the runtime's backoff.
#[test]
fn a_limit_below_the_clients_own_three_connections_fails_no_pull() {
    in_parallel(2, |is_through| {
        let registry = limited(2, Excess::Status(429));
        let image = push_image(&registry, &[12 * MIB; 6]);
        let daemon = with_ranges(&registry).start();
        let client = if is_through == 1 { app(&daemon) } else { registry.client(APP) };

        client.pull_like(Runtime::Crio, &image).run("v1").unwrap();

        assert!(registry.refused_transfers() <= 24, "{} refusals", registry.refused_transfers());
    });
}

#[test]
fn the_next_pull_starts_within_the_limit_that_the_last_one_met() {
    let (registry, next) = (limited(4, Excess::Status(429)), Image::new(&[8 * MIB; 3]));
    let first = push_image(&registry, &[8 * MIB; 3]);
    registry.push("team/other", "v1", &next);
    let daemon = with_ranges(&registry).start();
    app(&daemon).pull_like(Runtime::Crio, &first).run("v1").unwrap();
    registry.forget();

    daemon.client(HOST, "team/other").pull_like(Runtime::Crio, &next).run("v1").unwrap();

    assert!(registry.refused_transfers() <= 2, "{} refusals", registry.refused_transfers());
}

#[test]
fn connections_are_added_while_they_raise_the_rate() {
    let registry = Registry::with().connection_rate(2 * MIB).start();
    let blob = push_blob(&registry, 32 * MIB);
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    assert!(registry.most_transfers() >= 6, "{} at most", registry.most_transfers());
    assert!(registry.bytes_sent() <= blob.size() * 11 / 10, "{} bytes", registry.bytes_sent());
}

#[test]
fn connections_are_given_back_where_the_link_is_the_limit() {
    let registry = Registry::with().total_rate(8 * MIB).start();
    let [first, next] = [(); 2].map(|()| push_blob(&registry, 20 * MIB));
    let daemon = with_ranges(&registry).start();
    warm_blob(&daemon, &first);
    registry.forget();

    warm_blob(&daemon, &next);

    assert!(registry.most_transfers() <= 4, "{} at once", registry.most_transfers());
}

#[test]
fn a_registry_that_is_slow_to_begin_is_not_asked_for_many_small_ranges() {
    let registry = Registry::with().first_byte(Duration::from_secs(2)).connection_rate(100 * MIB).start();
    let blob = push_blob(&registry, 64 * MIB);
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    // Ranges are sized by the measured rate, which a busy machine lowers. The shortest would make dozens.
    assert!(registry.count(When::blobs()) <= 8, "{} requests", registry.count(When::blobs()));
}

#[test]
fn a_throttled_manifest_holds_up_no_other_repositorys_layers() {
    let ((registry, running), gate) = (registry_with_blob(8 * MIB), Gate::closed());
    let later = push_blob(&registry, MIB);
    let throttled = Reply::error(429, "TOOMANYREQUESTS").header("retry-after", 3600);
    registry.always(When::manifests().naming("team/other"), Fault::reply(throttled));
    // The cut makes sure that the download needs another request after the 429.
    registry.once(When::blob(&running), Fault::HoldAt(100 * KIB, gate.clone()));
    registry.once(When::blob(&running), Fault::CutAt(101 * KIB));
    let daemon = with_ranges(&registry).set("upstream.answer_timeout", "1m").start();
    let response = app(&daemon).blob(&running).open();

    daemon.client(HOST, "team/other").manifest("v1").get().assert_status(429);
    gate.open();

    response.verify(&running).unwrap();
    app(&daemon).blob(&later).get().assert_is(&later);
}

#[test]
fn a_spent_quota_is_relayed_at_once() {
    let (registry, image) = registry_with_image(&[KIB]);
    let spent = Reply::error(429, "TOOMANYREQUESTS").header("ratelimit-remaining", "0;w=21600");
    registry.always(When::manifests().method("GET"), Fault::reply(spent));
    let daemon = with_ranges(&registry).start();

    let error = app(&daemon).pull_like(Runtime::Containerd, &image).run("v1").unwrap_err();

    assert!(error.to_string().contains("429"), "{error}");
    let gets = registry.count(When::manifests().method("GET"));
    assert!(gets <= 6, "{gets} requests for containerd's six tries");
}
