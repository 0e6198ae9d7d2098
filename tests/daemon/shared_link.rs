//! On a link that all connections share, bytes that nobody waits for delay those that somebody does. The link's
//! byte count stands in for the clock.

use std::{thread, time::Duration};

use nearpull_testkit::{Image, MIB, Registry, Runtime, eventually};

use crate::scene::*;

/// The most that a partial or cancelled pull may fetch beyond what a direct one would.
const READ_AHEAD_ALLOWANCE: u64 = 24 * MIB;
/// What may be on its way when a transfer is ended.
const IN_FLIGHT: u64 = 2 * MIB;
/// This long without a byte counts as the end of the traffic.
const QUIET: Duration = Duration::from_secs(2);

fn link(rate: u64) -> Registry {
    Registry::with().total_rate(rate).start()
}

#[test]
fn a_small_pull_beside_a_large_one_gets_its_share() {
    let (registry, small) = (link(4 * MIB), Image::new(&[MIB]));
    let large = push_image(&registry, &[24 * MIB; 4]);
    registry.push("team/small", "v1", &small);
    let mut daemon = with_ranges(&registry).start();
    let (of_large, of_small) = (app(&daemon), daemon.client(HOST, "team/small"));

    let meanwhile = thread::scope(|scope| {
        scope.spawn(|| drop(of_large.pull("v1", &large)));
        eventually("the large pull is under way", || registry.bytes_sent() > 6 * MIB);
        let before = registry.bytes_sent();
        let pulled = of_small.pull("v1", &small);
        let meanwhile = registry.bytes_sent() - before;
        daemon.kill();
        pulled.map(|()| meanwhile).unwrap()
    });

    // Direct it has one connection of four, so the link carries 4 MiB.
    assert!(meanwhile <= 8 * MIB, "the link carried {meanwhile} bytes meanwhile");
}

#[test]
fn bytes_that_a_client_can_use_next_come_before_bytes_further_on() {
    let registry = link(4 * MIB);
    let blob = push_blob(&registry, 64 * MIB);
    let daemon = with_ranges(&registry).start();

    app(&daemon).blob(&blob).open().verify_to(&blob, 6 * MIB).unwrap();

    assert!(registry.bytes_sent() <= 10 * MIB, "{} bytes for the first 6 MiB", registry.bytes_sent());
}

#[test]
fn read_ahead_takes_only_what_the_wanted_layer_leaves() {
    let registry = link(4 * MIB);
    let image = push_image(&registry, &[[6 * MIB].as_slice(), &[8 * MIB; 6]].concat());
    let daemon = with_ranges(&registry).start();

    app(&daemon).pull_like(Runtime::Containerd, &image).only(&[0]).run("v1").unwrap();

    assert!(registry.bytes_sent() <= 9 * MIB, "{} bytes for a layer of 6 MiB", registry.bytes_sent());
}

#[test]
fn a_pull_of_one_layer_fetches_no_more_than_the_allowance_besides() {
    let registry = link(32 * MIB);
    let image = push_image(&registry, &[[4 * MIB].as_slice(), &[16 * MIB; 6]].concat());
    let daemon = with_ranges(&registry).start();

    app(&daemon).pull_like(Runtime::Containerd, &image).only(&[0]).run("v1").unwrap();

    let besides = registry.wait_until_quiet(QUIET) - image.layers[0].size();
    assert!(besides <= READ_AHEAD_ALLOWANCE + IN_FLIGHT, "{besides} bytes besides");
}

#[test]
fn traffic_stops_soon_after_the_client_has_left() {
    let registry = link(16 * MIB);
    let image = push_image(&registry, &[16 * MIB; 8]);
    let daemon = with_ranges(&registry).start();
    app(&daemon).manifest("v1").get().assert_status(200);
    let mut responses: Vec<_> =
        image.layers[..3].iter().map(|layer| app(&daemon).blob(layer).open()).collect();
    for (response, layer) in responses.iter_mut().zip(&image.layers) {
        response.verify_to(layer, MIB).unwrap();
    }

    drop(responses);
    let at_leaving = registry.bytes_sent();

    let afterwards = registry.wait_until_quiet(QUIET) - at_leaving;
    assert!(afterwards <= READ_AHEAD_ALLOWANCE + IN_FLIGHT, "{afterwards} bytes after it left");
}
