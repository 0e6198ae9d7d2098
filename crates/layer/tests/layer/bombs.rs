//! Small streams that ask for much disk, memory or time.

use nearpull_layer::{Job, Reason};
use nearpull_testkit::{Compression, GIB, MIB, TarEntry, tar};

use crate::Node;

#[tokio::test]
async fn a_huge_file_is_refused_at_its_header() {
    let node = Node::new();
    let sparse =
        TarEntry::file("holes", "").record("GNU.sparse.numblocks", "1").record("GNU.sparse.map", "0,0");
    for size in [GIB as i64, i64::MAX] {
        assert_eq!(
            node.refusal(&[TarEntry { size: Some(size), ..TarEntry::file("a", "") }]).await,
            Reason::TooLarge
        );
        let sparse = sparse.clone().record("GNU.sparse.size", size.to_string());
        assert_eq!(node.refusal(&[sparse]).await, Reason::TooLarge);
    }
    node.wait_until_clean();
}

#[tokio::test]
async fn a_terabyte_after_the_archives_end_is_not_inflated() {
    let blob = Compression::Zstd.apply(&vec![0; 64 * MIB as usize]).repeat(16 * 1024);
    assert_eq!(Node::new().stream(&blob, b"").await.unwrap_err().reason, Reason::TooLarge);
}

#[tokio::test]
async fn entries_without_content_count_too() {
    // An entry for the root creates nothing, which keeps this test quick.
    let blob = Compression::Zstd.apply(&TarEntry::directory(".").bytes().repeat(100_000));
    assert_eq!(Node::new().stream(&blob, b"").await.unwrap_err().reason, Reason::TooLarge);
}

#[tokio::test]
async fn headers_and_paths_have_limits() {
    let node = Node::new();
    let file = TarEntry::file("file", "");
    let cases = [
        TarEntry { size: Some(GIB as i64), ..TarEntry::new(b'x', "pax") },
        TarEntry { size: Some(GIB as i64), ..TarEntry::new(b'L', "long name") },
        (0..129).fold(file, |file, index| file.xattr(&format!("user.{index}"), "")),
        TarEntry::file("a/".repeat(130) + "deep", ""),
        TarEntry::file(format!("{}/", "a".repeat(200)).repeat(16) + "long", ""),
    ];
    for entry in cases {
        assert_eq!(node.refusal(&[entry]).await, Reason::TooLarge);
    }
}

#[tokio::test]
async fn a_zstd_window_is_limited() {
    let (node, archive) = (Node::new(), tar(&[TarEntry::file("a", "")]));
    // A frame's header, and then its last block, which is stored as it is.
    let block = (archive.len() << 3 | 1).to_le_bytes();
    let with_window =
        |log: u8| [b"\x28\xb5\x2f\xfd\0", &[(log - 10) << 3][..], &block[..3], &archive].concat();
    // The second would wait for ever if the first kept its memory.
    for _ in 0..2 {
        node.stream(&with_window(25), &archive).await.unwrap();
    }
    assert_eq!(node.stream(&with_window(26), &archive).await.unwrap_err().reason, Reason::TooLarge);
    // The limit is the same for a later frame.
    let growing = |log| [Compression::Zstd.apply(b""), with_window(log)].concat();
    node.stream(&growing(25), &archive).await.unwrap();
    let declined = node.stream(&growing(26), &archive).await.unwrap_err();
    assert!(declined.detail.contains("too much memory"), "{declined}");
}

#[tokio::test]
async fn nothing_is_written_below_the_floor_of_free_space() {
    let (node, archive) = (Node::new(), tar(&[TarEntry::file("a", "")]));
    let job = Job { min_free: u64::MAX, ..node.job(&archive, &archive) };
    assert_eq!(node.run(job, &archive, &[]).await.unwrap_err().reason, Reason::DiskFull);
}
