//! What the entries of an archive become.

use std::{
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
};

use nearpull_layer::{Finished, Reason};
use nearpull_testkit::{Dialect, TarEntry};

use crate::{Node, names, read};

fn stat(layer: &Finished, name: &str) -> Metadata {
    layer.path().join(name).symlink_metadata().unwrap()
}

fn mode(layer: &Finished, name: &str) -> u32 {
    stat(layer, name).mode() & 0o7777
}

#[tokio::test]
async fn modes_and_times_survive_later_entries() {
    let node = Node::new();
    let entries = [
        TarEntry::directory("bin/").mode(0o1777).record("mtime", "5.25"),
        TarEntry::file("bin/su", "program").mode(0o4755).record("atime", "2000000000"),
        TarEntry { modified: -1, ..TarEntry::symlink("bin/sh", "su") },
    ];
    let layer = node.layer(&entries, &[]).await.unwrap();
    assert_eq!([mode(&layer, ""), mode(&layer, "bin"), mode(&layer, "bin/su")], [0o755, 0o1777, 0o4755]);
    assert_eq!((stat(&layer, "bin").mtime(), stat(&layer, "bin").mtime_nsec()), (5, 250_000_000));
    assert_eq!(
        (stat(&layer, "bin/su").mtime(), stat(&layer, "bin/su").atime()),
        (1_000_000_000, 2_000_000_000)
    );
    assert_eq!(stat(&layer, "bin/sh").mtime(), 0);
}

#[tokio::test]
async fn a_hard_link_shares_the_file_and_has_the_last_word_on_its_mode() {
    let node = Node::new();
    let entries =
        [TarEntry::file("a", "old"), TarEntry::hard_link("b", "/a").mode(0o600), TarEntry::file("a", "new")];
    let layer = node.layer(&entries, &[]).await.unwrap();
    assert_eq!([read(&layer, "a"), read(&layer, "b")], [b"new", b"old"]);
    assert_eq!([mode(&layer, "a"), mode(&layer, "b")], [0o644, 0o600]);
}

#[tokio::test]
async fn a_gnu_long_name_wins_over_a_pax_path() {
    let (node, long) = (Node::new(), "n".repeat(200));
    let entry = TarEntry { dialect: Dialect::Gnu, ..TarEntry::file(&long, "").record("path", "short") };
    assert_eq!(names(node.layer(&[entry], &[]).await.unwrap().path()), [long]);
}

#[tokio::test]
async fn a_directory_has_no_content_whatever_its_size_says() {
    let node = Node::new();
    let entries = [TarEntry { size: Some(512), ..TarEntry::directory("a") }, TarEntry::file("b", "")];
    assert_eq!(names(node.layer(&entries, &[]).await.unwrap().path()), ["a", "b"]);
}

#[tokio::test]
async fn the_holes_of_a_sparse_file_are_zeros() {
    let node = Node::new();
    let sparse = |map| {
        let entry = TarEntry::file("file", "abc").record("GNU.sparse.numblocks", "2");
        [entry.record("GNU.sparse.size", "8").record("GNU.sparse.map", map)]
    };
    assert_eq!(read(&node.layer(&sparse("1,2,5,1"), &[]).await.unwrap(), "file"), b"\0ab\0\0c\0\0");
    for map in ["1,2,2,1", "1,2,8,1", "1,1,5,1", "1,2,5,2", "1,3", "-1,2,5,1"] {
        assert_eq!(node.refusal(&sparse(map)).await, Reason::Corrupt, "{map}");
    }
}

#[tokio::test]
async fn a_whiteout_deletes_in_the_first_layer_and_is_a_device_above_it() {
    let node = Node::new();
    let entries = [TarEntry::file("gone", ""), TarEntry::file("kept", ""), TarEntry::file(".wh.gone", "")];
    let base = node.layer(&entries, &[]).await.unwrap();
    assert_eq!(names(base.path()), ["kept"]);
    let upper = node.layer(&[TarEntry::file(".wh.kept", "")], &[&base]).await.unwrap();
    assert!(stat(&upper, "kept").file_type().is_char_device() && stat(&upper, "kept").rdev() == 0);
}

#[tokio::test]
async fn an_unlisted_parent_takes_after_the_nearest_lower_layer() {
    let node = Node::new();
    let directories = ["tmp", "var", "opt", "srv"].map(|name| TarEntry::directory(name).mode(0o1777));
    let base = node.layer(&directories, &[]).await.unwrap();
    let middle = [TarEntry::directory("var").mode(0o750), TarEntry::file("opt", "")];
    let middle = node.layer(&middle, &[&base]).await.unwrap();
    let mut entries = ["tmp/new/a", "var/a", "opt/a", "srv/a"].map(|name| TarEntry::file(name, "")).to_vec();
    entries.push(TarEntry::directory("srv").mode(0o700));
    let top = node.layer(&entries, &[&middle, &base]).await.unwrap();
    let modes = ["tmp", "tmp/new", "var", "opt", "srv"].map(|name| mode(&top, name));
    assert_eq!(modes, [0o1777, 0o755, 0o750, 0o755, 0o700]);
}

#[tokio::test]
async fn what_containerd_refuses_or_might_treat_otherwise_is_declined() {
    let node = Node::new();
    let file = |name| TarEntry::file(name, "");
    let cases = [
        vec![TarEntry::new(b'S', "sparse")],
        vec![TarEntry::hard_link("link", "absent")],
        vec![TarEntry::directory("a"), file("a")],
        vec![file("a"), file("a/b")],
        vec![file(".wh..")],
        vec![file("a").owner(-1, 0)],
        vec![TarEntry::symlink("a", "a"), file("a/b")],
        vec![TarEntry::symlink("a", "b"), TarEntry::symlink("b", "/etc"), file("a/c/d")],
        vec![file("a/b"), file(".wh..wh..opq")],
    ];
    for entries in cases {
        assert_eq!(node.refusal(&entries).await, Reason::Unsupported, "{entries:?}");
    }
    node.wait_until_clean();
}

#[tokio::test]
async fn a_finished_layer_replaces_an_empty_upper_directory() {
    let node = Node::new();
    let upper = node.dir.path().join("upper");
    fs::create_dir(&upper).unwrap();
    node.layer(&[TarEntry::file("a", "")], &[]).await.unwrap().move_to(&upper).unwrap();
    node.wait_until_clean();
    assert_eq!(names(&upper), ["a"]);
}
