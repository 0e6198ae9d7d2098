//! A node whose peers have nothing to add answers exactly as a lone node does, through outages and deletions, with and
//! without kept images.
//!
//! Requests come one at a time and fetch whole images, so that no answer depends on a race or on background work.

use std::fmt::Write;

use nearpull_testkit::Random;

use super::{for_each_seed, rule::Rule, steps::*, world::World};

const STEPS: usize = 40;
const HAZARDS: Hazards = Hazards { pages: true, mirror_logins: false, stand_ins: true };

fn draw(random: &mut Random, is_registry_well: bool) -> Step {
    let repository = random.pick(&REPOSITORIES);
    match random.below(16) {
        0..3 if !is_registry_well => Step::AtRegistry(None),
        0 | 3 => Step::AtRegistry(Some(trouble(random, HAZARDS))),
        4 => Step::AtRegistry(Some(random.pick(&[Trouble::Deleted, Trouble::Down]))),
        5 | 6 => {
            Step::SetReaders(Repository::First, random.pick(&[None, Some(FIRST_READERS), Some(&["bob"])]))
        }
        7 => Step::Restart { node: 0, by_kill: false },
        _ => {
            let (caller, is_pod) = (random.pick(&CALLERS), random.one_in(4));
            let wish = Wish { caller, is_pod, repository, content: Content::Of(repository) };
            let pull = [Object::Tag, Object::Manifest, Object::Config, Object::Layer];
            let objects = &pull[random.pick(&[0, 0, 1])..];
            Step::Read(objects.iter().map(|&object| Read { wish, node: 0, method: "GET", object }).collect())
        }
    }
}

/// Returns how many reads were served while the registry had trouble.
fn run(seed: u64) -> usize {
    let mut random = Random::new(seed);
    let ttls = random.pick(&[Ttls::Zero, Ttls::Endless]);
    let layout = Layout {
        nodes: 1,
        mirror: None,
        bucket: Covers::Nothing,
        ttls,
        ..Layout::draw(&mut random, HAZARDS)
    };
    let mut worlds = [layout, Layout { nodes: 2, ..layout }].map(World::start);
    let (mut rule, mut history, mut served) = (Rule::new(layout), format!("seed {seed}, {layout:?}\n"), 0);
    for _ in 0..STEPS {
        let step = draw(&mut random, rule.is_registry_well());
        rule.follow(&step);
        let Step::Read(reads) = &step else {
            writeln!(history, "{step:?}").unwrap();
            worlds.iter_mut().for_each(|world| drop(world.perform(&step)));
            continue;
        };
        for read in reads {
            let [alone, among_peers] = worlds.each_ref().map(|world| world.is_served(read));
            writeln!(history, "{read:?}: alone {alone}, among peers {among_peers}").unwrap();
            assert_eq!(alone, among_peers, "{history}");
            assert!(!alone || rule.allows(read), "bytes leaked\n{history}");
            served += usize::from(alone && !rule.is_registry_well());
        }
    }
    served
}

#[test]
fn a_lone_node_and_a_node_with_peers_give_the_same_answers() {
    assert!(for_each_seed(run) > 0, "nothing was served in an outage, so no rule for one was compared");
}
