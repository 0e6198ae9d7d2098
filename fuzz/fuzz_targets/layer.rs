//! A layer's stream, extracted for real above a small lower layer. Nothing may change outside its directory.
//!
//! This runs without the child's confinement, so that it tests the extractor's own handling of paths. For that
//! reason it refuses to run as root.
#![no_main]

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = tempfile::tempdir().unwrap().keep();
    assert_ne!(scratch.metadata().unwrap().uid(), 0, "run this target as an ordinary user");
    fs::create_dir_all(scratch.join("lower/directory")).unwrap();
    fs::write(scratch.join("lower/file"), "unchanged").unwrap();
    symlink("/directory", scratch.join("lower/link")).unwrap();
    fs::create_dir(scratch.join("staging")).unwrap();
    scratch
});

fuzz_target!(|layer: &[u8]| {
    let (staging, lower) = (SCRATCH.join("staging"), [SCRATCH.join("lower")]);
    let root = staging.join("fs");
    let outside = || ["", "lower", "lower/directory", "lower/file", "lower/link", "staging"].map(state);
    let is_base = layer.len() % 2 == 1;
    fs::create_dir(&root).unwrap();
    let before = outside();

    let working_directory = std::env::current_dir().unwrap();
    let result = nearpull_layer::unpack_unconfined(layer, &root, if is_base { &[] } else { &lower });
    std::env::set_current_dir(working_directory).unwrap();

    assert_eq!(outside(), before);
    let is_compressed = matches!(layer, [0x1f | 0x28 | 0x50..=0x5f, ..]);
    if let (Ok(diff_id), false) = (result, is_compressed) {
        assert!(diff_id.matches(layer));
    }
    remove(&root);
});

// A header with a wrong checksum, or with another owner than this user, ends the extraction.
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let size = fuzzer_mutate(data, size, max_size);
    let owner = SCRATCH.metadata().unwrap();
    for block in data[..size].as_chunks_mut::<512>().0 {
        if block[257..].starts_with(b"ustar") && !seed.is_multiple_of(16) {
            block[108..124]
                .copy_from_slice(&format!("{:07o}\0{:07o}\0", owner.uid(), owner.gid()).as_bytes()[..16]);
            block[148..156].fill(b' ');
            let sum: u32 = block.iter().copied().map(u32::from).sum();
            block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        }
    }
    size
});

/// Any change to a file, or to a directory's list of names, moves its `ctime`.
fn state(name: &str) -> (u64, u64, i64, i64) {
    let stat = SCRATCH.join(name).symlink_metadata().unwrap();
    (stat.ino(), stat.nlink(), stat.ctime(), stat.ctime_nsec())
}

/// The archive may have made directories that their owner cannot enter.
fn remove(directory: &Path) {
    fs::set_permissions(directory, fs::Permissions::from_mode(0o700)).unwrap();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            remove(&entry.path())
        } else {
            fs::remove_file(entry.path()).unwrap()
        }
    }
    fs::remove_dir(directory).unwrap();
}
