//! The cache of a 0.2.0 node, and its bucket. The node had pulled the public `team/app:v1`, the public
//! `team/closed:v1` that the registry later refused, and the private `team/private:v1`, all of `registry.test`.

use std::{fs, path::Path};

use nearpull_testkit::{Bucket, Daemon, Registry};

use super::{fetch_all, restore};
use crate::scene::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/daemon/releases/0.2.0");
const PUBLIC: &str = "@PUBLIC";
const CLOSED: &str = "@CLOSED";
const PRIVATE: &str = "@PRIVATE";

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
        bucket.put(key.to_str().unwrap(), fs::read(path).unwrap());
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

#[test]
#[ignore]
fn generate() {
    let (registry, bucket) = (hub(), Bucket::start());
    let mut daemon = nearpull(&registry).bucket(&bucket).start();
    for (name, label) in [(APP, "PUBLIC"), ("team/closed", "CLOSED"), ("team/private", "PRIVATE")] {
        let image =
            nearpull_testkit::Image::of(vec![nearpull_testkit::Blob::of(format!("a layer of {name}\n"))]);
        registry.push(name, "v1", &image);
        println!("@@{label}={}", image.digest());
        if label == "PRIVATE" {
            registry.set_user("alice", "right");
            registry.make_private(name, &["alice"]);
            daemon
                .client(HOST, name)
                .presenting(&registry.bearer(Some("alice"), name))
                .pull("v1", &image)
                .unwrap();
        } else {
            daemon.client(HOST, name).pull("v1", &image).unwrap();
            bucket.wait_for_tag(&format!("{HOST}/{name}"), "v1", image.digest());
        }
    }
    registry.make_private("team/closed", &[]);
    daemon.client(HOST, "team/closed").manifest("v1").get().assert_status(401);
    std::thread::sleep(std::time::Duration::from_secs(4));
    daemon.stop();
    std::process::Command::new("cp")
        .arg("-r")
        .arg(daemon.setup.cache_dir())
        .arg("/tmp/w/fx/cache")
        .status()
        .unwrap();
    for key in bucket.keys("") {
        let path = Path::new("/tmp/w/fx/bucket").join(&key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bucket.get(&key).unwrap()).unwrap();
    }
}
