//! A bucket that is slow, down, read-only, wrongly configured or damaged fails no pull, and `doctor` names the cause.

use std::{os::unix::fs::FileExt, sync::Mutex};

use nearpull_testkit::{Bucket, BucketFault, Finish, Gate, KIB, MIB, Setup, Signal, eventually};
use serde_json::Value;

use super::{NAME, fill, filled, node, pull_config};
use crate::{
    commands::{command, json, started},
    scene::*,
};

/// `doctor`'s warnings about the bucket, each with its fix.
fn warnings(setup: &Setup) -> String {
    let setup = setup.clone().set("runtime.host_root", "node").set("upstream.connect_timeout", SOON);
    let findings: Vec<Value> =
        serde_json::from_slice(&command(&setup, &["doctor", "--json"]).finish().stdout).unwrap();
    let own = findings.iter().filter(|it| it["check"] == "bucket" && it["level"] != "ok");
    own.map(|it| format!("{}: {} {}\n", it["level"], it["message"], it["fix"])).collect()
}

#[test]
fn a_bucket_that_cannot_be_used_is_asked_once_at_most() {
    type Break = fn(&Bucket, Setup) -> Setup;
    fn failing(bucket: &Bucket, setup: Setup, fault: BucketFault) -> Setup {
        bucket.script(move |_| Some(fault.clone()));
        setup
    }
    let cases: [(Break, &str); 8] = [
        (|bucket, setup| (bucket.stop(), setup).1, "Connection refused"),
        (
            |bucket, setup| {
                failing(bucket, setup, BucketFault::Hold(Gate::closed())).set("bucket.timeout", SOON)
            },
            "no answer within 1.0 s",
        ),
        (|bucket, setup| failing(bucket, setup, BucketFault::Error(503, "SlowDown")), "503 SlowDown"),
        (
            |bucket, setup| failing(bucket, setup, BucketFault::Error(403, "SignatureDoesNotMatch")),
            "check the credentials",
        ),
        (|bucket, setup| failing(bucket, setup, BucketFault::Error(301, "PermanentRedirect")), "AWS_REGION"),
        (|_, setup| setup.set("bucket.url", "s3://typo"), "create the bucket, or correct bucket.url"),
        (|_, setup| setup.env("AWS_SECRET_ACCESS_KEY", ""), "SecretAccessKey"),
        (|_, setup| setup.env("AWS_REGION", "eu west"), "AWS_REGION: it holds a space"),
    ];
    let (registry, image) = registry_with_image(&[KIB, KIB, KIB]);
    for (spoil, cause) in cases {
        let bucket = Bucket::start();
        let setup = node(&registry, &bucket)
            .env("AWS_SESSION_TOKEN", "secret-of-the-session")
            .set("log.level", "trace");
        let daemon = started(&spoil(&bucket, setup));

        app(&daemon).pull("v1", &image).unwrap();

        assert_eq!(bucket.count(|it| it.method == "GET" && it.key.starts_with("blobs/")), 0, "{cause}");
        let warnings = warnings(&daemon.setup);
        assert!(warnings.starts_with("\"warn\"") && warnings.contains(cause), "{cause}: {warnings}");
        assert!(!(warnings + &daemon.log()).contains("secret-of"), "{cause}");
    }
}

#[test]
fn a_transfer_that_is_cut_or_stalls_goes_on_at_the_registry() {
    let (registry, bucket, image) = filled(&[4 * MIB]);
    for fault in [BucketFault::CutAfter(1 << 20), BucketFault::StallAfter(1 << 20, Gate::closed())] {
        let layer = image.layers[0].clone();
        bucket.script(move |it| it.is_for("GET", &layer).then(|| fault.clone()));
        let daemon = node(&registry, &bucket).set("bucket.timeout", "3s").start();
        registry.forget();

        app(&daemon).blob(&image.layers[0]).open().verify(&image.layers[0]).unwrap();

        assert!((2 * MIB..4 * MIB).contains(&registry.bytes_sent()), "{}", registry.bytes_sent());
    }
}

#[test]
fn with_the_registry_down_a_brief_failure_of_the_bucket_fails_no_pull() {
    let (registry, bucket, image) = filled(&[4 * MIB, KIB]);
    registry.stop();
    let (layer, left) = (image.layers[0].clone(), Mutex::new(vec![true, true, false, false]));
    bucket.script(move |it| {
        let is_cut = it.is_for("GET", &layer).then(|| left.lock().unwrap().pop())??;
        Some(if is_cut { BucketFault::CutAfter(1 << 20) } else { BucketFault::Error(503, "SlowDown") })
    });

    app(&node(&registry, &bucket).start()).pull("v1", &image).unwrap();
}

#[test]
fn a_read_only_bucket_serves_and_causes_no_download_and_uploads_resume_with_the_right() {
    let (registry, bucket, old) = filled(&[KIB]);
    bucket.script(|it| {
        (!matches!(&*it.method, "GET" | "HEAD")).then_some(BucketFault::Error(403, "AccessDenied"))
    });
    let daemon = started(&node(&registry, &bucket));
    eventually("it has found out", || !json(&daemon, "status")["bucket"]["write_problem"].is_null());

    app(&daemon).pull("v1", &old).unwrap();
    assert_eq!(bucket.bytes_sent(), old.size());
    let warning = warnings(&daemon.setup);
    assert!(warning.contains("upload failed") && warning.contains("403 AccessDenied"), "{warning}");

    let new = push_image(&registry, &[MIB]);
    pull_config(&daemon, &new);
    eventually("it has tried twice", || bucket.count(|it| it.is("PUT", "uploads/")) > 2);
    assert_eq!(registry.bytes_sent_of(&new.layers[0]), 0);

    bucket.behave();
    bucket.wait_for_tag(NAME, "v1", new.digest());
    eventually("it has no more to say", || warnings(&daemon.setup).is_empty());
}

#[test]
fn a_damaged_or_missing_object_is_never_served_and_is_replaced() {
    let (registry, bucket, image) = filled(&[MIB]);
    let flipped = |mut bytes: Vec<u8>| {
        *bytes.last_mut().unwrap() ^= 1;
        bytes
    };
    let (layer, manifest) = (&image.layers[0], &image.manifest.content);
    // Like a mirror's, a large blob's wrong bytes show only at its end, and cost the runtime one more try.
    for (blob, damage, failed_tries) in [
        (layer, Some(flipped(layer.bytes())), 1),
        (layer, Some(layer.slice(0..KIB)), 0),
        (manifest, Some(flipped(manifest.bytes())), 0),
        (layer, None, 0),
    ] {
        let (key, is_damaged) = (bucket.key_of(blob).unwrap(), damage.is_some());
        match damage {
            Some(bytes) => bucket.put(&key, bytes),
            None => bucket.delete(&key),
        }
        let daemon = started(&node(&registry, &bucket));

        let tries = (0..3).position(|_| app(&daemon).pull("v1", &image).is_ok());

        assert_eq!(tries, Some(failed_tries), "{key}");
        eventually("it is replaced", || bucket.has(blob));
        assert_eq!(warnings(&daemon.setup).contains("1 damaged object"), is_damaged);
    }
}

#[test]
fn a_damaged_or_misplaced_statement_counts_for_nothing_and_is_replaced() {
    let (registry, bucket, image) = filled(&[KIB]);
    let [tag] = &bucket.keys(&format!("confirmed/{NAME}/_tags/"))[..] else { panic!("no tag") };
    bucket.put(&tag.replace("/v1/", "/v2/"), bucket.get(tag).unwrap());
    bucket.put(tag, vec![b'{'; 1 << 20]);
    registry.stop();

    let daemon = node(&registry, &bucket).start();
    for tag in ["v1", "v2"] {
        app(&daemon).manifest(tag).get().assert_status(502);
    }

    registry.resume();
    fill(&registry, &bucket, "v1", &image);
}

#[test]
fn a_file_that_has_rotted_on_the_node_is_not_uploaded() {
    let ((registry, image), bucket) = (registry_with_image(&[4 * MIB]), Bucket::start());
    let mut daemon = nearpull(&registry).start();
    warm_image(&daemon, &image);
    daemon.stop();
    daemon.tamper_with(HOST, &image.layers[0]).write_all_at(b"rot", MIB).unwrap();
    let daemon = daemon.setup.clone().bucket(&bucket).start();

    pull_config(&daemon, &image);

    bucket.wait_for_tag(NAME, "v1", image.digest());
    assert!(bucket.has(&image.layers[0]));
}

#[test]
fn a_stalled_upload_holds_two_parts_and_no_pull_and_is_abandoned_cleanly() {
    let ((registry, image), bucket, gate) =
        (registry_with_image(&[40 * MIB, 40 * MIB]), Bucket::start(), Gate::closed());
    let held = gate.clone();
    bucket.script(move |it| it.query.contains_key("partNumber").then(|| BucketFault::Hold(held.clone())));
    let mut daemon = node(&registry, &bucket).set("shutdown_grace", SOON).start();
    app(&daemon).pull("v1", &image).unwrap();
    gate.wait_for(2);
    eventually("both layers have begun", || bucket.unfinished_uploads() == 2);

    app(&daemon).pull("v1", &image).unwrap();
    assert!(daemon.stop().success());

    assert_eq!((gate.arrivals(), bucket.unfinished_uploads()), (2, 0));
    for directory in
        ["uploads/", &format!("confirmed/{NAME}/_manifests/"), &format!("confirmed/{NAME}/_tags/")]
    {
        assert_eq!(bucket.keys(directory), [""; 0]);
    }
}

#[test]
fn a_shutdown_waits_for_an_upload_and_a_failed_part_is_sent_again_by_itself() {
    let ((registry, image), bucket, gate) =
        (registry_with_image(&[20 * MIB]), Bucket::start(), Gate::closed());
    let faults = [BucketFault::Error(500, "InternalError"), BucketFault::Error(500, "InternalError")];
    let faults = Mutex::new([&faults[..], &[BucketFault::Hold(gate.clone())]].concat().into_iter());
    bucket.script(move |it| {
        it.query.get("partNumber").filter(|part| *part == "3").and_then(|_| faults.lock().unwrap().next())
    });
    let mut daemon = node(&registry, &bucket).start();
    app(&daemon).pull("v1", &image).unwrap();
    gate.wait_for(1);

    daemon.signal(Signal::TERM);
    daemon.wait_for_log("draining");
    gate.open();

    assert!(daemon.wait().success());
    assert!(bucket.has(&image.layers[0]) && bucket.has_tag(NAME, "v1", image.digest()));
    assert_eq!(bucket.count(|it| it.query.contains_key("uploads")), 1);
}
