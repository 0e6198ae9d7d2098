//! MinIO as the bucket, and containerd as the client.

use nearpull_testkit::{
    Finish, Image, KIB, MIB, Registry, Setup, eventually,
    real::{Minio, Sandbox},
};

use crate::{APP, HOST, IMAGE, containerd_behind, nearpull};

fn output(setup: &Setup, arguments: &[&str]) -> String {
    let output = setup.program().args(arguments).arg("--config").arg(setup.config_file()).finish();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

#[test]
fn an_image_outlives_its_node_and_its_registry_until_it_is_pruned() {
    let sandbox = Sandbox::enter();
    let (registry, minio) = (Registry::start(), Minio::start(&sandbox));
    let image = Image::unpackable(&[20 * MIB, KIB]).multi_platform();
    registry.push(APP, "v1", &image);
    let new_node = || nearpull(&registry.url()).bucket_at(&minio.url());
    let pull = |reference: &str| {
        let mut daemon = new_node().start();
        let pulled = containerd_behind(&sandbox, &daemon).pull(reference, &[]);
        assert!(daemon.stop().success());
        pulled
    };

    pull(IMAGE).unwrap();
    assert_eq!(minio.keys("blobs/").len(), image.blobs().count());
    assert!(!minio.request("GET", "?uploads=").unwrap().contains("<Upload>"));

    registry.forget();
    pull(IMAGE).unwrap();
    assert!(registry.bytes_sent() <= 3, "a byte a blob shows that the repository has it");

    registry.stop();
    pull(IMAGE).unwrap();
    pull(&format!("{HOST}/{APP}@{}", image.digest())).unwrap();

    let (prune, all) =
        (|setup, flags: &[&str]| output(&setup, &[&["bucket", "prune"], flags].concat()), minio.keys(""));
    assert!(prune(new_node(), &["--unused-for=1h"]).contains("Removed 0 images"));
    assert!(prune(new_node().set("keep.images", [HOST]), &["--unused-for=0s"]).contains("Removed 0 images"));
    assert!(prune(new_node(), &["--unused-for=0s", "--dry-run"]).contains(IMAGE));
    assert_eq!(minio.keys(""), all);
    eventually("all is pruned", || prune(new_node(), &["--unused-for=0s"]).contains("That leaves 0 B"));
    assert_eq!(minio.keys(""), [""; 0]);
    assert!(pull(IMAGE).is_err());
}

#[test]
fn doctor_names_what_a_real_server_objects_to() {
    let sandbox = Sandbox::enter();
    let (registry, minio) = (Registry::start(), Minio::start(&sandbox));
    let setup = nearpull(&registry.url()).bucket_at(&minio.url()).set("runtime.host_root", "node");
    for (setup, said) in [
        (setup.clone(), "s3://images/cluster can be read"),
        (setup.clone().env("AWS_SECRET_ACCESS_KEY", "wrong"), "403 SignatureDoesNotMatch"),
        (setup.clone().env("AWS_ACCESS_KEY_ID", "wrong"), "403 InvalidAccessKeyId"),
        (setup.clone().set("bucket.url", "s3://typo"), "404 NoSuchBucket"),
        (setup.clone().set("bucket.endpoint", minio.url().replace("http", "https")), "check bucket.endpoint"),
    ] {
        let report = output(&setup, &["doctor"]);
        assert!(report.contains(said), "{report}");
    }
}
