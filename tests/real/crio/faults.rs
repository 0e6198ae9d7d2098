//! Whatever goes wrong, the pull succeeds and the store stays sound.

use std::{
    fs::{self, File},
    thread,
    time::{Duration, SystemTime},
};

use nearpull_testkit::{
    Blob, Compression, Fault, Gate, KIB, Layer, MIB, PATIENCE, TarEntry, When, eventually,
    real::{Pull, Puller, Sandbox},
    tar,
};

use super::{Scene, layer, name};
use crate::{PULLERS, seeded, stacks::tree::children};

/// Returns once the first of two layers is in the store, and the second is half extracted.
fn pull_halfway(scene: &Scene, tag: &str) -> (Pull, Gate) {
    let (layers, gate) = ([layer(&format!("{tag}-low")), layer("high")], Gate::closed());
    scene.push(tag, &layers);
    scene.registry.always(When::blob(&layers[1].blob), Fault::HoldAt(64 * KIB, gate.clone()));
    let pull = scene.node.start_pull(&name(tag), PATIENCE);
    gate.wait_for(1);
    eventually("the first layer is whole", || {
        scene.node.layers().iter().any(|it| it["diff-digest"] == layers[0].diff_id && it["flags"].is_null())
    });
    (pull, gate)
}

fn wait_until_nothing_is_staged(scene: &Scene) {
    eventually("nothing is staged", || {
        fs::read_dir(scene.node.root().join("overlay/staging")).into_iter().flatten().next().is_none()
    });
}

#[test]
fn a_killed_agent_or_proxy_costs_no_pull() {
    let sandbox = Sandbox::enter();
    for &puller in PULLERS {
        let mut scene = Scene::start(&sandbox, puller);
        // No CRI-O that is still kept up has a library as old as that one, which resumes no download.
        for &victim in &["agent", "proxy"][..if puller == Puller::OldSkopeo { 1 } else { 2 }] {
            let (pull, gate) = pull_halfway(&scene, victim);
            if victim == "agent" {
                scene.agent.kill();
            } else {
                scene.daemon.kill();
                scene.daemon = scene.daemon.setup.start();
            }
            gate.open();
            assert_eq!(pull.wait(), Ok(()), "{puller:?}, {victim}");
            scene.restart_agent();
        }
        wait_until_nothing_is_staged(&scene);
        scene.node.assert_sound();
    }
}

#[test]
fn the_layers_of_a_pull_that_never_finished_go_after_a_while() {
    let sandbox = Sandbox::enter();
    for &puller in PULLERS {
        let mut scene = Scene::start(&sandbox, puller);
        scene.push("kept", &[layer("kept")]);
        scene.node.pull(&name("kept")).unwrap();
        drop(pull_halfway(&scene, "abandoned"));
        wait_until_nothing_is_staged(&scene);

        for mark in children(&scene.node.root().join("nearpull-unclaimed")) {
            let _ = File::open(mark).and_then(|mark| mark.set_modified(SystemTime::UNIX_EPOCH));
        }
        scene.restart_agent();

        eventually("only the image's layer is left", || {
            scene.node.podman(&["images"]).is_ok() && scene.node.layers().len() == 1
        });
        scene.node.assert_sound();
    }
}

#[test]
fn a_full_disk_leaves_a_sound_store_and_the_next_pull_works() {
    let sandbox = Sandbox::enter();
    for &puller in PULLERS {
        let disk = sandbox.disk(128 * MIB);
        let scene = Scene::on(&sandbox, puller, disk.path());
        let large =
            Layer::new(tar(&[TarEntry::file("zeros", vec![0; 32 * MIB as usize])]), Compression::Gzip);
        let image = scene.push("v1", &[layer("small"), large]);
        disk.fill(16 * MIB);
        assert!(scene.node.pull(&name("v1")).is_err());
        assert_eq!(scene.record(&image)["declined"]["reason"], "disk");

        disk.fill(100 * MIB);
        scene.node.pull(&name("v1")).unwrap();
        scene.node.assert_sound();
    }
}

#[test]
fn a_store_with_an_unknown_field_is_left_alone_and_doctor_says_why() {
    let mut scene = Scene::start(&Sandbox::enter(), PULLERS[0]);
    scene.push("v1", &[layer("first")]);
    scene.node.pull(&name("v1")).unwrap();
    let mut layers = scene.node.layers();
    layers[0]["novelty"] = true.into();
    scene.node.write("root/overlay-layers/layers.json", &serde_json::to_string(&layers).unwrap());

    scene.agent.kill();
    scene.agent = scene.daemon.setup.start_agent();

    eventually("doctor names the field", || scene.text(&["doctor"]).contains("unknown field \"novelty\""));
    scene.push("v2", &[layer("second")]);
    scene.node.pull(&name("v2")).unwrap();
    assert!(!scene.agent.log().contains("unpacked an image"));
}

/// Two pulls share a base, while an image on that base is removed and the agent is killed at some instant.
#[test]
fn kills_among_pulls_and_removals_leave_a_sound_store() {
    let (sandbox, mut random) = (Sandbox::enter(), seeded(27));
    for &puller in PULLERS {
        let mut scene = Scene::start(&sandbox, puller);
        let many = |base: &Layer| {
            let small = |index| {
                Layer::new(
                    tar(&[TarEntry::file(format!("{index}"), Blob::generate(KIB).bytes())]),
                    Compression::Gzip,
                )
            };
            Vec::from_iter([base.clone()].into_iter().chain((0..6).map(small)))
        };
        let base = layer("base");
        for round in 0..10 {
            let tags = [2 * round, 2 * round + 1].map(|number| number.to_string());
            let pulls = tags.each_ref().map(|tag| {
                scene.push(tag, &many(&base));
                scene.node.start_pull(&name(tag), PATIENCE)
            });
            thread::scope(|scope| {
                // The other image of the last round keeps the base, whose removal would fail the library's own pull too.
                scope.spawn(|| (round > 0).then(|| scene.node.remove(&name(&(2 * round - 1).to_string()))));
                thread::sleep(Duration::from_millis(random.below(500)));
                scene.agent.kill();
            });
            assert_eq!(pulls.map(Pull::wait), [Ok(()), Ok(())], "{puller:?}, round {round}");
            scene.restart_agent();
        }
        wait_until_nothing_is_staged(&scene);
        scene.node.assert_sound();
    }
}
