//! Compression, the diffID, and where a stream may end.

use nearpull_layer::{Format, Job, Reason, Settings};
use nearpull_oci::Digest;
use nearpull_testkit::{Blob, Compression, MIB, TarEntry, tar};

use crate::{Node, names, read, settings};

fn archive() -> Vec<u8> {
    tar(&[TarEntry::file("first", "one"), TarEntry::file("second", "two")])
}

#[tokio::test]
async fn every_compression_and_number_of_threads_gives_the_same_files() {
    let sizes = (0..300).map(|index| index * 7).chain([MIB, 3 * MIB + 1]);
    let files: Vec<_> =
        sizes.map(|size| TarEntry::file(size.to_string(), Blob::generate(size).bytes())).collect();
    let archive = tar(&files);
    for compression in [Compression::None, Compression::Gzip, Compression::Zstd] {
        let blob = compression.apply(&archive);
        for threads in 1..=4 {
            let node = Node::with(Settings { threads, ..settings() });
            let layer = node.stream(&blob, &archive).await.unwrap();
            for file in &files {
                assert!(
                    read(&layer, str::from_utf8(&file.name).unwrap()) == file.content,
                    "{threads} threads"
                );
            }
            let report = layer.report();
            assert_eq!(report.diff_id, Digest::sha256(&archive));
            assert_eq!([report.read, report.unpacked], [blob.len() as u64, archive.len() as u64]);
            assert_eq!(report.entries, files.len() as u64);
        }
    }
}

#[tokio::test]
async fn members_and_frames_are_joined() {
    let (node, archive) = (Node::new(), archive());
    let parts = [&archive[..700], &[], &archive[700..]];
    let skippable_frame = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
    let gzip = parts.map(|part| Compression::Gzip.apply(part)).concat();
    let zstd = parts.map(|part| [skippable_frame.clone(), Compression::Zstd.apply(part)].concat()).concat();
    for blob in [gzip, zstd] {
        assert_eq!(read(&node.stream(&blob, &archive).await.unwrap(), "second"), b"two");
    }
}

#[tokio::test]
async fn the_diff_id_covers_what_follows_the_archive() {
    let node = Node::new();
    let longer = [archive(), vec![7; 9 * MIB as usize]].concat();
    assert_eq!(names(node.stream(&longer, &longer).await.unwrap().path()), ["first", "second"]);
    assert_eq!(node.stream(&longer, &archive()).await.unwrap_err().reason, Reason::WrongDiffId);
    node.wait_until_clean();
}

#[tokio::test]
async fn an_archive_may_end_where_go_lets_it() {
    let (node, archive) = (Node::new(), archive());
    for (length, files) in [(0, 0), (515, 1), (600, 1), (1024, 1), (2048, 2), (2560, 2)] {
        let layer = node.stream(&archive[..length], &archive[..length]).await.unwrap();
        assert_eq!(names(layer.path()).len(), files, "{length}");
    }
    for length in [100, 514, 1100, 2100, 2600] {
        let declined = node.stream(&archive[..length], &archive[..length]).await.unwrap_err();
        assert_eq!(declined.reason, Reason::Corrupt, "{length}");
    }
}

#[tokio::test]
async fn damaged_compression_is_declined() {
    let (node, archive) = (Node::new(), archive());
    for compression in [Compression::Gzip, Compression::Zstd] {
        let blob = compression.apply(&archive);
        for damaged in [blob[..blob.len() - 1].to_vec(), [&blob[..], b"garbage after the end"].concat()] {
            assert_eq!(node.stream(&damaged, &archive).await.unwrap_err().reason, Reason::Corrupt);
        }
    }
}

#[tokio::test]
async fn a_stream_is_read_to_its_stated_size() {
    let (node, archive) = (Node::new(), archive());
    let blob = Compression::Gzip.apply(&archive);
    let job = node.job(&blob, &archive);
    node.run(job.clone(), &[&blob[..], b"the next response"].concat(), &[]).await.unwrap();
    assert_eq!(node.run(job, &blob[..30], &[]).await.unwrap_err().reason, Reason::Stream);
}

#[tokio::test]
async fn an_oci_tar_layer_is_never_decompressed() {
    let (node, archive) = (Node::new(), archive());
    let blob = Compression::Gzip.apply(&archive);
    let format = Format::of(Compression::None.media_type()).unwrap();
    let declined = node.run(Job { format, ..node.job(&blob, &archive) }, &blob, &[]).await.unwrap_err();
    assert_eq!(declined.reason, Reason::Corrupt);
    assert_eq!(Format::of("application/vnd.oci.image.layer.v1.tar+gzip+encrypted"), None);
}
