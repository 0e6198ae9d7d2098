//! Seeded sequences of callers, changes of access, odd answers, outages and restarts, checked against one rule:
//! a caller receives bytes only if the registry would have given them to that caller within the stated time.
//!
//! `docs/security.md` states the times and the exceptions, and [`rule`] restates them. `MODEL_SEEDS=500` runs more
//! sequences than usual. A new kind of source needs a place in [`world::World`], and a line in the rule only if
//! it may stand in for the registry.

mod rule;
mod same_answers;
mod steps;
mod world;

use std::{env, fmt::Write};

use nearpull_testkit::{Random, in_parallel};

use self::{
    rule::Rule,
    steps::{Hazards, Layout, Step},
    world::World,
};

const STEPS: usize = 30;
const SEEDS: usize = 12;
const SEEDS_AT_ONCE: usize = 6;

/// Returns how many reads were served.
fn run(seed: u64, hazards: Hazards) -> usize {
    let mut random =
        Random::new(seed << 2 | u64::from(hazards.pages) << 1 | u64::from(hazards.mirror_logins));
    let layout = Layout::draw(&mut random, hazards);
    let (mut world, mut rule) = (World::start(layout), Rule::new(layout));
    let (mut history, mut served) = (format!("seed {seed}, {layout:?}\n"), 0);
    for _ in 0..STEPS {
        let step = Step::draw(&mut random, layout, hazards, rule.is_registry_well());
        rule.follow(&step);
        let received = world.perform(&step);
        match step {
            Step::Read(reads) => {
                writeln!(history, "{} reads, of which were served: {received:?}", reads.len())
            }
            step => writeln!(history, "{step:?}"),
        }
        .unwrap();
        for read in &received {
            assert!(rule.allows(read), "bytes leaked to {read:?}\n{history}");
        }
        served += received.len();
    }
    served
}

/// Returns the mean of the results.
fn for_each_seed(run: impl Fn(u64) -> usize + Sync) -> usize {
    let seeds = env::var("MODEL_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let results = in_parallel(SEEDS_AT_ONCE, |first| {
        (first..seeds).step_by(SEEDS_AT_ONCE).map(|seed| run(seed as u64)).sum::<usize>()
    });
    results.iter().sum::<usize>() / seeds
}

fn check(hazards: Hazards) {
    assert!(for_each_seed(|seed| run(seed, hazards)) >= 10, "a proxy that refuses everything proves nothing");
}

#[test]
fn no_bytes_leak_as_access_changes_through_outages_and_restarts() {
    check(Hazards { pages: false, mirror_logins: false, stand_ins: false });
}

#[test]
fn no_bytes_leak_after_a_gateways_pages() {
    check(Hazards { pages: true, mirror_logins: false, stand_ins: false });
}

#[test]
fn no_bytes_leak_through_a_mirrors_login() {
    check(Hazards { pages: false, mirror_logins: true, stand_ins: false });
}

#[test]
fn no_bytes_leak_with_both_pages_and_a_mirrors_login() {
    check(Hazards { pages: true, mirror_logins: true, stand_ins: false });
}

#[test]
fn no_bytes_leak_to_new_nodes_through_peers_the_bucket_or_kept_images() {
    check(Hazards { pages: true, mirror_logins: false, stand_ins: true });
}
