//! The cache of a 0.2.0 node, and its bucket. The node had pulled the public `team/app:v1`, the public
//! `team/closed:v1` that the registry later refused, and the private `team/private:v1`, all of `registry.test`.

use std::{fs, path::Path};

use nearpull_testkit::{Bucket, Daemon, Registry, media};

use super::{fetch_all, restore};
use crate::scene::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/daemon/releases/0.2.0");
const PUBLIC: &str = "sha256:fd6be416464f665562f2013e139c170ceb36541bb88351cdd6f8c588d2c37b78";
const CLOSED: &str = "sha256:3c71da87cf26dba5096024093f0591e7390f2b654932fbd175b7450d29136c8b";
const PRIVATE: &str = "sha256:d2f613326bf4f94b961e371d6d3354b32664ed61b294a12a3423dd114f4e2860";

#[track_caller]
fn assert_serves_only_the_public_image(daemon: &Daemon) {
    for reference in ["v1", PUBLIC] {
        assert_eq!(fetch_all(&app(daemon), reference, PUBLIC), 3);
    }
    for (repository, digest) in [("team/closed", CLOSED), ("team/private", PRIVATE)] {
        for reference in ["v1", digest] {
            daemon.client(HOST, repository).manifest(reference).get().assert_status(502);
        }
    }
}

fn upload(bucket: &Bucket, path: &Path) {
    if path.is_dir() {
        fs::read_dir(path).unwrap().for_each(|entry| upload(bucket, &entry.unwrap().path()));
    } else {
        let key = path.strip_prefix(Path::new(FIXTURE).join("bucket")).unwrap();
        // An object's media type is not in its file.
        let media_type = if key.starts_with("manifests") { media::OCI_MANIFEST } else { "a/b" };
        bucket.put_as(key.to_str().unwrap(), media_type, fs::read(path).unwrap());
    }
}

#[test]
fn its_cache_serves_an_outage_as_it_did() {
    let registry = Registry::start();
    registry.stop();
    let setup = nearpull(&registry);
    restore(&Path::new(FIXTURE).join("cache"), setup.cache_dir());

    assert_serves_only_the_public_image(&setup.start());
}

#[test]
fn its_bucket_serves_a_new_node_in_an_outage() {
    let (registry, bucket) = (Registry::start(), Bucket::start());
    registry.stop();
    upload(&bucket, &Path::new(FIXTURE).join("bucket"));

    assert_serves_only_the_public_image(&nearpull(&registry).bucket(&bucket).start());
}
