use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::Instant;

use super::{
    Demand, Failure, Order, Priority, Scheduler,
    simulation::{MIB, Network, Outcome, Pull, Refusal, Simulation},
};

const NO_CAP: u64 = 1000 * MIB;
const LARGE: [u64; 4] = [160 * MIB, 24 * MIB, 8 * MIB, MIB];

fn distant() -> Network {
    Network::new(30, 20 * MIB, NO_CAP)
}

fn shared(link_rate: u64) -> Network {
    Network::new(30, NO_CAP, link_rate)
}

/// Through the scheduler and direct, having checked that no pull is slower than 1.15 times direct plus 0.3 s.
#[track_caller]
fn never_worse(network: Network, pulls: &[Pull]) -> (Outcome, Outcome) {
    let (ours, direct) = (Simulation::new(network).run(pulls), Simulation::direct(network).run(pulls));
    for (seconds, direct_seconds) in ours.seconds.iter().zip(&direct.seconds) {
        assert!(*seconds <= 1.15 * direct_seconds + 0.3, "{ours:?} against {direct:?}");
    }
    assert!(ours.failures <= direct.failures, "{ours:?} against {direct:?}");
    (ours, direct)
}

#[test]
fn a_cap_on_each_connection_earns_more_of_them() {
    let (ours, direct) = never_worse(distant(), &[Pull::of(&LARGE)]);
    assert!(ours.seconds[0] * 10.0 < direct.seconds[0], "{ours:?}");
    assert!(ours.bytes < direct.bytes + MIB, "{ours:?}");
}

#[test]
fn connections_keep_to_the_configured_bounds() {
    // A blob that a client waits for always has one connection beside the host's extra ones.
    for (extra, per_blob, most) in [(32, 2, 2), (2, 16, 3), (32, 16, 16)] {
        let outcome = Simulation::with_bounds(distant(), extra, per_blob).run(&[Pull::of(&[160 * MIB])]);
        assert_eq!(outcome.most_at_once, most, "{extra} extra, {per_blob} for a blob");
    }
}

#[test]
fn small_layers_are_fetched_side_by_side() {
    let (ours, direct) = never_worse(distant(), &[Pull::of(&[2 * MIB, 64 << 10, 64 << 10].repeat(10))]);
    assert!(ours.seconds[0] * 4.0 < direct.seconds[0], "{ours:?} against {direct:?}");
}

#[test]
fn connections_are_added_only_until_the_link_is_full() {
    let mut simulation = Simulation::new(Network::new(30, 5 * MIB, 30 * MIB));
    let [first, second] = [(); 2].map(|()| simulation.run(&[Pull::of(&[300 * MIB])]));
    assert!(first.seconds[0] < 11.5 && second.seconds[0] < 11.5, "{first:?}, {second:?}");
    assert!(second.most_at_once <= 10, "{second:?}");
}

#[test]
fn a_shared_link_is_tried_once_and_remembered() {
    let mut simulation = Simulation::new(shared(20 * MIB));
    let [first, second] = [(); 2].map(|()| simulation.run(&[Pull::of(&[48 * MIB])]));
    assert!(first.requests > 1 && first.bytes < 52 * MIB, "{first:?}");
    assert_eq!((second.requests, second.bytes), (1, 48 * MIB));
}

#[test]
fn ranges_on_a_fast_link_stay_near_the_front_of_the_blob() {
    let (ours, _) = never_worse(Network::new(4, 400 * MIB, NO_CAP), &[Pull::of(&[1024 * MIB])]);
    assert!(ours.most_at_once > 1 && ours.most_out_of_order < 64 * MIB, "{ours:?}");
}

#[test]
fn a_config_fetched_on_trust_does_not_cost_a_warmed_layer_its_connection() {
    let (mut scheduler, now) = (Scheduler::default(), Instant::now());
    let host = Simulation::new(distant()).host;
    let warm = |scheduler: &mut Scheduler, size| {
        let job = scheduler.add(host.clone(), 0, Some(size));
        scheduler.set_demand(job, Some(Demand { priority: Priority::Warm, until: u64::MAX }));
    };
    warm(&mut scheduler, MIB);
    let [Order::Open { id, .. }] = scheduler.plan(now)[..] else { panic!("the layer has no connection") };
    assert!(scheduler.answered(id, &host, 0..MIB, MIB, now));

    let later = now + Duration::from_millis(200);
    warm(&mut scheduler, 400);
    assert!(matches!(scheduler.plan(later)[..], [Order::Open { .. }]));
    assert_eq!(scheduler.plan(later), []);
}

#[test]
fn a_refused_extra_connection_never_costs_the_client_its_own() {
    let retry_after = Refusal::With(Failure::TooMany(Some(Duration::from_secs(10))));
    for refusal in [retry_after, Refusal::With(Failure::MaybeTooMany), Refusal::Queue] {
        for limit in [3, 4, 8] {
            let network = Network { limit: Some((limit, refusal)), ..Network::new(30, 12 * MIB, NO_CAP) };
            assert_eq!(never_worse(network, &[Pull::of(&[24 * MIB; 6])]).0.failures, 0, "{network:?}");
        }
    }
}

#[test]
fn a_hosts_limit_is_remembered_for_the_next_pull() {
    let network = Network { limit: Some((4, Refusal::With(Failure::TooMany(None)))), ..distant() };
    let mut simulation = Simulation::new(network);
    let [first, second] = [(); 2].map(|()| simulation.run(&[Pull::of(&[24 * MIB; 6])]));
    assert!(first.refusals > 0 && second.refusals == 0, "{first:?}, {second:?}");
}

#[test]
fn clients_take_turns_at_a_host_that_takes_fewer_than_they_open() {
    let network = Network {
        limit: Some((2, Refusal::With(Failure::TooMany(None)))),
        ..Network::new(30, 12 * MIB, NO_CAP)
    };
    let outcome = Simulation::new(network).run(&[Pull::of(&[24 * MIB; 6])]);
    assert!(outcome.failures <= 1 && outcome.seconds[0] < 6.6, "{outcome:?}");
}

#[test]
fn a_small_image_is_not_held_up_by_a_large_pull() {
    for starts in [0, 200, 1000, 9000].map(Duration::from_millis) {
        never_worse(shared(4 * MIB), &[Pull::of(&[24 * MIB; 4]), Pull { starts, ..Pull::of(&[MIB]) }]);
    }
}

#[test]
fn read_ahead_leaves_a_shared_link_to_the_layer_that_is_wanted() {
    let first_only = Pull { wanted: 1, ..Pull::of(&[4, 16, 16, 16, 16, 16, 16].map(|size| size * MIB)) };
    assert!(never_worse(shared(6 * MIB), &[first_only]).0.bytes < 6 * MIB);
}

#[test]
fn traffic_stops_when_the_client_leaves() {
    let cancelled = Pull { leaves: Some(Duration::from_secs(1)), ..Pull::of(&[24 * MIB; 8]) };
    assert!(never_worse(shared(8 * MIB), &[cancelled]).0.bytes < 9 * MIB);
}

#[test]
fn a_range_that_trickles_is_raced() {
    for (request, seconds) in [(0, 4.0), (1, 1.5), (5, 1.5), (20, 1.5)] {
        let outcome =
            Simulation::new(Network { trickling: Some(request), ..distant() }).run(&[Pull::of(&[96 * MIB])]);
        assert!(outcome.requests > request && outcome.seconds[0] < seconds, "request {request}: {outcome:?}");
    }
}

#[test]
fn a_blob_whose_requests_are_slow_to_begin_takes_one() {
    for delay_ms in [4000, 25_000] {
        assert_eq!(
            never_worse(Network::new(delay_ms, 100 * MIB, NO_CAP), &[Pull::of(&[64 * MIB])]).0.requests,
            1
        );
    }
}

#[test]
fn a_host_that_ignores_ranges_keeps_its_one_stream() {
    let (ours, direct) = never_worse(Network { ignores_ranges: true, ..distant() }, &[Pull::of(&[96 * MIB])]);
    assert!(ours.bytes < direct.bytes + MIB, "{ours:?}");
}

#[test]
fn two_pulls_share_the_extra_connections() {
    let later = Pull { starts: Duration::from_millis(500), ..Pull::of(&[64 * MIB]) };
    let outcome = Simulation::new(Network::new(30, 4 * MIB, NO_CAP)).run(&[Pull::of(&[200 * MIB; 3]), later]);
    assert!(outcome.seconds[1] < 2.0, "{outcome:?}");
}

#[test]
fn the_first_response_finishes_a_blob_whose_ranges_are_refused_halfway() {
    for failure in [Failure::Other, Failure::MaybeTooMany, Failure::TooMany(None)] {
        for closes_ms in [200, 1000, 3000, 6000] {
            let closes = Some((Duration::from_millis(closes_ms), failure));
            let network = Network { closes, ..Network::new(30, 2 * MIB, NO_CAP) };
            let (ours, _) = never_worse(network, &[Pull::of(&[200 * MIB])]);
            assert_eq!(ours.failures, 0, "{network:?}");
        }
    }
}

#[test]
fn keeping_the_first_response_alive_costs_few_bytes() {
    let (ours, direct) = never_worse(Network::new(30, MIB, NO_CAP), &[Pull::of(&[400 * MIB])]);
    assert!(ours.bytes > direct.bytes + 4 * MIB && ours.bytes * 100 < direct.bytes * 105, "{ours:?}");
}

#[test]
fn a_sender_that_writes_in_bursts_earns_more_connections_too() {
    let (ours, direct) = never_worse(Network { burst: 512 << 10, ..distant() }, &[Pull::of(&[64 * MIB])]);
    assert!(ours.seconds[0] * 4.0 < direct.seconds[0], "{ours:?}");
}

fn networks() -> impl Strategy<Value = Network> {
    let rates = || prop::sample::select(vec![2 * MIB, 6 * MIB, 20 * MIB, 60 * MIB, 200 * MIB]);
    let refusals = prop::sample::select(vec![
        Refusal::With(Failure::TooMany(Some(Duration::from_secs(10)))),
        Refusal::With(Failure::TooMany(None)),
        Refusal::With(Failure::MaybeTooMany),
        Refusal::Queue,
    ]);
    let delays = prop::sample::select(vec![2, 30, 100, 500]);
    (delays, rates(), rates(), prop::option::weighted(0.3, (3..12usize, refusals)))
        .prop_map(|(delay, each, link, limit)| Network { limit, ..Network::new(delay, each, link) })
}

fn layers() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(
        (14..25u32, 0..100u64).prop_map(|(power, more)| (1 << power) * (100 + more) / 100),
        1..10,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7439), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn a_whole_pull_is_never_much_slower_or_larger_than_direct(network in networks(), layers in layers()) {
        let (ours, direct) = never_worse(network, &[Pull::of(&layers)]);
        prop_assert!(ours.bytes * 10 <= direct.bytes * 11, "{ours:?} against {direct:?}");
    }

    #[test]
    fn nor_is_a_pull_of_the_first_layers_only(network in networks(), layers in layers(), wanted in 1..4usize) {
        never_worse(network, &[Pull { wanted: wanted.min(layers.len()), ..Pull::of(&layers) }]);
    }
}
