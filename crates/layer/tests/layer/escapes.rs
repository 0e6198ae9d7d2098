//! Archives that aim at a directory of the test's own, beside the staging directory.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use nearpull_testkit::{TarEntry, tar};

use crate::{Node, names, read};

/// Everything about a directory and its one file that an archive might change.
fn state(directory: &Path) -> impl PartialEq + std::fmt::Debug + use<> {
    let describe = |path: &Path| {
        let stat = path.symlink_metadata().unwrap();
        (stat.ino(), stat.mode(), stat.nlink(), stat.len(), stat.mtime(), stat.ctime(), stat.ctime_nsec())
    };
    (names(directory), describe(directory), describe(&directory.join("secret")))
}

fn attempts(outside: &str) -> Vec<Vec<TarEntry>> {
    let mut attempts = Vec::new();
    // The layer's root is staging/layer-*/fs.
    for directory in [outside, "../../../outside", "a/../../../../outside"] {
        let secret = format!("{directory}/secret");
        let (to_directory, to_secret) =
            (TarEntry::symlink("link", directory), TarEntry::symlink("link", &secret));
        attempts.extend([
            vec![TarEntry::file(&secret, "changed")],
            vec![TarEntry::file("innocent", "changed").record("path", &secret)],
            vec![TarEntry::directory(directory).mode(0o777)],
            vec![TarEntry::file(format!("{directory}/.wh.secret"), "")],
            vec![TarEntry::hard_link("link", &secret)],
            vec![to_secret.clone(), TarEntry::file("link", "changed")],
            vec![to_secret.clone(), TarEntry::hard_link("again", "link").mode(0o777).xattr("user.a", "b")],
            vec![to_secret.mode(0o777).xattr("user.a", "b")],
            vec![to_directory.clone(), TarEntry::file("link/secret", "changed")],
            vec![to_directory.clone(), TarEntry::file("link/new/file", "")],
            vec![to_directory.clone(), TarEntry::file("link/.wh.secret", "")],
            vec![to_directory.clone(), TarEntry::file("link/.wh..wh..opq", "")],
            vec![to_directory.clone(), TarEntry::hard_link("stolen", "link/secret")],
            vec![to_directory.clone(), TarEntry::directory("link").mode(0o777)],
            vec![TarEntry::directory("link"), to_directory.clone()],
            vec![
                to_directory,
                TarEntry::symlink("second", "link"),
                TarEntry::file("second/secret", "changed"),
            ],
        ]);
    }
    attempts
}

#[tokio::test]
async fn nothing_outside_the_layer_changes() {
    let node = Node::new();
    let outside = node.dir.path().join("outside");
    fs::create_dir(&outside).and_then(|()| fs::write(outside.join("secret"), "secret")).unwrap();
    let (before, base) = (state(&outside), node.layer(&[], &[]).await.unwrap());
    for entries in attempts(outside.to_str().unwrap()) {
        for lower in [&[][..], &[&base]] {
            drop(node.layer(&entries, lower).await);
            assert_eq!(state(&outside), before, "{entries:?}");
        }
        // The path handling must hold by itself, without the changed root.
        let staging = tempfile::tempdir_in(node.staging()).unwrap();
        let root = staging.path().join("fs");
        fs::create_dir(&root).unwrap();
        drop(nearpull_layer::unpack_unconfined(&tar(&entries), &root, &[]));
        assert_eq!(state(&outside), before, "unconfined: {entries:?}");
    }
    assert_eq!(names(node.dir.path()), ["outside", "staging"]);
}

#[tokio::test]
async fn paths_that_climb_stop_at_the_root() {
    let node = Node::new();
    let entries = [
        TarEntry::file("../../a", "one"),
        TarEntry::symlink("up", "../../.."),
        TarEntry::file("up/b", "two"),
        TarEntry::symlink("absolute", "/etc"),
        TarEntry::file("absolute/c", "six"),
    ];
    let layer = node.layer(&entries, &[]).await.unwrap();
    assert_eq!(["a", "b", "etc/c"].map(|name| read(&layer, name)), [b"one", b"two", b"six"]);
}

#[tokio::test]
async fn a_lower_layers_symlink_lends_no_attributes_from_outside() {
    let node = Node::new();
    let base =
        node.layer(&[TarEntry::symlink("link", node.dir.path().to_str().unwrap())], &[]).await.unwrap();
    fs::set_permissions(node.dir.path(), std::os::unix::fs::PermissionsExt::from_mode(0o711)).unwrap();
    let upper = node.layer(&[TarEntry::file("link/file", "")], &[&base]).await.unwrap();
    assert_eq!(upper.path().join("link").metadata().unwrap().mode() & 0o7777, 0o755);
}

#[tokio::test]
async fn a_name_cannot_forge_a_line_of_the_log() {
    let name = format!("a\nERROR \x1b[31m{}", "x".repeat(3000));
    let declined = Node::new().layer(&[TarEntry::new(b'Z', name)], &[]).await.unwrap_err();
    assert!(declined.detail.contains(r"a\nERROR \x1b") && declined.detail.len() <= 400, "{declined}");
}
