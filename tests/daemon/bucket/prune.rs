//! `bucket prune`, alone and beside uploads.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use nearpull_testkit::{
    Blob, Bucket, BucketFault, BucketRequest, Finish, Gate, Image, KIB, Process, Registry, Setup, Signal,
    eventually,
};
use serde_json::Value;

use super::{NAME, fill, filled, node};
use crate::{commands::command, scene::*};

const MONTH: Duration = Duration::from_secs(31 * 86_400);
const PRUNE: [&str; 4] = ["bucket", "prune", "--unused-for", "30d"];

/// The images that it lists.
#[track_caller]
fn prune(setup: &Setup, flags: &[&str]) -> Vec<String> {
    let output = command(setup, &PRUNE).arg("--json").args(flags).finish();
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    report["images"].as_array().unwrap().iter().map(|it| it["image"].as_str().unwrap().into()).collect()
}

fn push_on(base: &Image, registry: &Registry, tag: &str) -> Image {
    let image = Image::of(vec![base.layers[0].clone(), Blob::generate(KIB)]).multi_platform();
    registry.push(APP, tag, &image);
    image
}

#[track_caller]
fn assert_whole(registry: &Registry, bucket: &Bucket, tag: &str, image: &Image) {
    registry.stop();
    app(&node(registry, bucket).start()).pull(tag, image).unwrap();
    registry.resume();
}

fn hold(bucket: &Bucket, is_it: impl Fn(&BucketRequest) -> bool + Send + Sync + 'static) -> Gate {
    let gate = Gate::closed();
    let held = gate.clone();
    bucket.script(move |it| is_it(it).then(|| BucketFault::Hold(held.clone())));
    gate
}

/// Holds a prune's deletion of an image's tag, and so all of its deletions.
fn hold_deletions(bucket: &Bucket) -> Gate {
    let is_first = AtomicBool::new(true);
    hold(bucket, move |it| it.query.contains_key("delete") && is_first.swap(false, Relaxed))
}

#[test]
fn it_removes_what_is_unused_and_leaves_what_the_rest_needs() {
    let (registry, bucket, unused) = filled(&[KIB, KIB]);
    let used = push_on(&unused, &registry, "used");
    fill(&registry, &bucket, "used", &used);
    bucket.put("notes.txt", "not nearpull's");
    bucket.age(MONTH);
    // A runtime that has an image asks only what its tag means.
    let mut daemon = node(&registry, &bucket).start();
    app(&daemon).manifest("used").head().assert_status(200);
    daemon.stop();
    let (setup, before) = (node(&registry, &bucket), bucket.keys(""));
    bucket.forget();

    assert_eq!(prune(&setup.clone().set("keep.images", ["registry.test/team/*"]), &["--dry-run"]), [""; 0]);
    let said = String::from_utf8(command(&setup, &PRUNE).arg("--dry-run").finish().stdout).unwrap();
    assert!(said.contains(&format!("{NAME}:v1  31d ago\nWould remove 1 image: ")), "{said}");
    assert_eq!((bucket.keys(""), bucket.count(|it| it.method != "GET")), (before, 0));

    assert_eq!(prune(&setup, &[]), [format!("{NAME}:v1")]);
    assert!(![&unused.config, &unused.layers[1], &unused.manifest.content].iter().any(|it| bucket.has(it)));
    assert_whole(&registry, &bucket, "used", &used);

    bucket.age(MONTH);
    assert_eq!(prune(&setup.clone().set("keep.images", ["registry.test/team/*"]), &[]), [""; 0]);
    assert_whole(&registry, &bucket, "used", &used);
    bucket.age(MONTH);
    prune(&setup.set("keep.images", ["registry.test/other/*"]), &[]);
    assert_eq!(
        bucket.keys("").into_iter().filter(|key| !key.starts_with("uploads/")).collect::<Vec<_>>(),
        ["notes.txt"]
    );
}

#[test]
fn it_spares_the_old_layers_that_an_upload_in_progress_relies_on() {
    let (registry, bucket, old) = filled(&[KIB, KIB]);
    bucket.age(MONTH);
    let new = push_on(&old, &registry, "v1");
    let gate = hold(&bucket, |it| it.method == "PUT" && it.key.starts_with("manifests/"));
    let mut daemon = node(&registry, &bucket).start();
    app(&daemon).pull("v1", &new).unwrap();
    gate.wait_for(1);

    prune(&daemon.setup, &[]);
    gate.open();
    daemon.stop();

    assert_whole(&registry, &bucket, "v1", &new);
}

#[test]
fn an_upload_that_begins_during_a_prune_confirms_its_image_only_afterwards() {
    let (registry, bucket, old) = filled(&[KIB, KIB]);
    bucket.age(MONTH);
    let new = push_on(&old, &registry, "new");
    let (gate, pruner) = (hold_deletions(&bucket), node(&registry, &bucket));
    let mut pruning = Process::spawn(&mut command(&pruner, &PRUNE));
    gate.wait_for(1);
    let daemon = node(&registry, &bucket).start();
    app(&daemon).pull("new", &new).unwrap();
    eventually("it has tried twice", || bucket.count(|it| it.is_for("PUT", &new.root().content)) > 1);
    assert!(!bucket.has_tag(NAME, "new", new.digest()));

    gate.open();
    assert!(pruning.wait().success());

    bucket.wait_for_tag(NAME, "new", new.digest());
    assert_whole(&registry, &bucket, "new", &new);
}

#[test]
fn a_prune_that_is_interrupted_or_killed_holds_up_no_upload_for_good() {
    for signal in [Signal::INT, Signal::KILL] {
        let (registry, bucket, old) = filled(&[KIB]);
        let (gate, pruner) = (hold(&bucket, |it| it.is("GET", "uploads/")), node(&registry, &bucket));
        let mut pruning = Process::spawn(&mut command(&pruner, &PRUNE));
        gate.wait_for(1);

        pruning.signal(signal);
        assert!(!pruning.wait().success());

        bucket.behave();
        assert_eq!(bucket.keys("prunes/").len(), usize::from(signal == Signal::KILL));
        bucket.age(Duration::from_secs(660));
        fill(&registry, &bucket, "new", &push_on(&old, &registry, "new"));
        prune(&node(&registry, &bucket), &[]);
        assert_eq!(bucket.keys("prunes/"), [""; 0]);
    }
}

#[test]
fn it_deletes_nothing_for_want_of_reading_what_a_kept_image_needs() {
    let (registry, bucket, image) = filled(&[KIB]);
    bucket.age(MONTH);
    let (setup, before) = (node(&registry, &bucket).set("keep.images", [NAME]), bucket.keys(""));

    bucket.script(|it| it.key.starts_with("manifests/").then_some(BucketFault::Error(503, "SlowDown")));
    let output = command(&setup, &PRUNE).finish();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("503 SlowDown"));

    bucket.behave();
    bucket.put(&bucket.key_of(&image.manifest.content).unwrap(), "damaged");
    prune(&setup, &[]);
    assert_eq!(bucket.keys(""), before);
}

#[test]
fn without_a_bucket_it_says_so() {
    let output = command(&unconfigured(), &PRUNE).finish();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("bucket.url"));
}
