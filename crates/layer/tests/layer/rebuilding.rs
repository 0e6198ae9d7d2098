//! A layer's archive comes back from its files byte for byte, or not at all.

use std::{
    fs::{self, File},
    io::{BufRead, Read, Seek, Write},
    os::unix::{fs::FileExt, net::UnixStream},
};

use nearpull_layer::{Extras, Finished, Reason, Rebuildable};
use nearpull_testkit::{Blob, Compression, KIB, MIB, TarEntry, tar};

use crate::{Node, file_of};

fn extras() -> Extras {
    Extras { writes_recipe: true, keeps_pace_with_disk: true, copy: None }
}

fn archive() -> Vec<u8> {
    let entries = [
        TarEntry::directory("a"),
        TarEntry::file("a/large", Blob::generate(19 * MIB + 7).bytes()),
        TarEntry::file("a/empty", ""),
        TarEntry::symlink("link", "a"),
        TarEntry::file(format!("link/{}", "long".repeat(40)), "through a symlink"),
        TarEntry::file("a/.wh.gone", "content that no file gets"),
    ];
    [tar(&entries), b"after the end".into()].concat()
}

async fn extract(node: &Node, archive: &[u8]) -> (Finished, Rebuildable) {
    let blob = Compression::Zstd.apply(archive);
    let permit = node.extractor.permit(u64::MAX).await.with(extras());
    let extraction = permit.start(node.job(&blob, archive), file_of(&blob)).unwrap();
    let layer = extraction.rebuildable().unwrap();
    (extraction.wait().await.unwrap().finish(&[], false).await.unwrap(), layer)
}

/// What was sent, whether it ended as a whole body does, and why not.
async fn rebuild(
    node: &Node,
    layer: &Rebuildable,
    offset: u64,
    follows: bool,
) -> (Vec<u8>, Result<(), Reason>) {
    let mut out = tempfile::tempfile().unwrap();
    let result = node.extractor.rebuild(layer, offset, follows, out.try_clone().unwrap().into()).await;
    out.rewind().unwrap();
    let (mut chunks, mut bytes, mut is_whole) = (std::io::BufReader::new(out), Vec::new(), false);
    while let Some(line) = chunks.by_ref().lines().map(Result::unwrap).find(|line| !line.is_empty()) {
        is_whole =
            chunks.by_ref().take(u64::from_str_radix(&line, 16).unwrap()).read_to_end(&mut bytes).unwrap()
                == 0;
    }
    assert_eq!(is_whole, result.is_ok());
    (bytes, result.map_err(|declined| declined.reason))
}

#[tokio::test]
async fn an_archive_is_rebuilt_from_any_offset_also_after_its_directory_has_moved() {
    let (node, archive) = (Node::new(), archive());
    let (finished, layer) = extract(&node, &archive).await;
    finished.move_to(&node.dir.path().join("snapshot")).unwrap();
    for offset in [0, 1, 1024, 5 * MIB + 3, archive.len() as u64 - 1, archive.len() as u64] {
        assert!(
            rebuild(&node, &layer, offset, false).await == (archive[offset as usize..].into(), Ok(())),
            "{offset}"
        );
    }
    assert!(fs::metadata(finished.recipe()).unwrap().len() < 8 * KIB);
}

#[tokio::test]
async fn no_byte_of_a_changed_file_leaves() {
    let (node, archive) = (Node::new(), archive());
    let (finished, layer) = extract(&node, &archive).await;
    let path = finished.path().join("a/large");
    File::options().write(true).open(&path).unwrap().write_all_at(b"rot", 9 * MIB).unwrap();
    let (sent, result) = rebuild(&node, &layer, 0, false).await;
    assert!(result == Err(Reason::Corrupt) && sent.len() as u64 > 7 * MIB && archive.starts_with(&sent));

    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink("/etc/passwd", &path).unwrap();
    assert_eq!(rebuild(&node, &layer, 0, false).await.1, Err(Reason::Corrupt));
}

#[tokio::test]
async fn a_layer_is_followed_while_it_arrives() {
    let (node, archive) = (Node::new(), archive());
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let extraction = node
        .extractor
        .permit(u64::MAX)
        .await
        .with(extras())
        .start(node.job(&archive, &archive), theirs)
        .unwrap();
    let (layer, bytes) = (extraction.rebuildable().unwrap(), archive.clone());
    let send = async {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        tokio::task::spawn_blocking(move || ours.write_all(&bytes)).await
    };
    let (rebuilt, extracted, _) = tokio::join!(rebuild(&node, &layer, 0, true), extraction.wait(), send);
    assert!(extracted.unwrap().report().has_recipe && rebuilt == (archive, Ok(())));
}

#[tokio::test]
async fn a_layer_that_replaces_its_own_file_is_extracted_and_has_no_recipe() {
    let (node, archive) = (Node::new(), tar(&[TarEntry::file("a", "first"), TarEntry::file("a", "second")]));
    let (finished, layer) = extract(&node, &archive).await;
    assert!(!finished.report().has_recipe && crate::read(&finished, "a") == b"second");
    assert!(rebuild(&node, &layer, 0, true).await.1.is_err());
}
