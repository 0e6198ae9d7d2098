use std::collections::VecDeque;

use nearpull_oci::{Digest, Platform, Registry};
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;

use super::*;
use crate::Pin;

const BLOCK: u64 = 4096;

struct Disk {
    space: Arc<Space>,
    _dir: TempDir,
}

fn key(id: u8) -> Key {
    Key::blob(&Registry::docker_hub(), &Digest::sha256(&[id]))
}

impl Disk {
    fn new(cap_in_blocks: u64) -> Self {
        let dir = TempDir::new().unwrap();
        Self { space: Self::open(dir.path(), cap_in_blocks, Amount::Bytes(0)), _dir: dir }
    }

    fn open(dir: &std::path::Path, cap_in_blocks: u64, min_free: Amount) -> Arc<Space> {
        let space = Space::new(
            Arc::new(Directory::new(dir.into())),
            Amount::Bytes(cap_in_blocks * BLOCK),
            min_free,
            Repositories::default(),
            |_| {},
        );
        space.scan().unwrap();
        Arc::new(space)
    }

    fn put(&self, id: u8, blocks: u64) -> bool {
        let Ok(room) = self.space.reserve(blocks * BLOCK) else { return false };
        let file = self.space.directory.stage_bytes(&vec![0; (blocks * BLOCK) as usize]).unwrap();
        room.place(file.into_temp_path(), &key(id)).unwrap();
        true
    }

    fn pin(&self, id: u8, blocks: u64) {
        let pin = Pin {
            image: format!("app:{id}").parse().unwrap(),
            platform: Platform::host(),
            owner: "cli".into(),
            digest: key(id).digest,
            files: vec![(key(id), blocks * BLOCK)],
        };
        self.space.pins.add(&pin, u64::MAX).unwrap();
    }

    fn held(&self) -> Vec<u8> {
        (0..12).filter(|id| self.space.stat(&key(*id)).is_ok()).collect()
    }
}

#[test]
fn a_file_that_cannot_fit_evicts_nothing() {
    let disk = Disk::new(10);
    disk.pin(0, 4);
    assert!(disk.put(0, 4) && disk.put(1, 4));
    assert!(!disk.put(2, 7));
    assert_eq!(disk.held(), [0, 1]);
    assert!(disk.put(3, 6));
    assert_eq!(disk.held(), [0, 3]);
}

#[test]
fn staging_files_count_against_the_cap() {
    let disk = Disk::new(10);
    let running = disk.space.reserve(6 * BLOCK).unwrap();
    assert!(!disk.put(0, 5));
    drop(running);
    assert!(disk.put(0, 5));
}

#[test]
fn eviction_follows_the_bytes_that_arrive_and_not_the_size_that_is_claimed() {
    let disk = Disk::new(10);
    assert!((0..5).all(|id| disk.put(id, 2)));

    let room = disk.space.admit(9 * BLOCK).unwrap();
    assert_eq!(disk.held(), [0, 1, 2, 3, 4]);
    room.fill(BLOCK).unwrap();
    assert_eq!(disk.held(), [1, 2, 3, 4]);
}

#[test]
fn min_free_goes_before_pins_and_leaves_only_room_for_small_files() {
    let mut disk = Disk::new(100);
    disk.pin(0, 30);
    assert!(disk.put(0, 30) && disk.put(1, 30));

    disk.space = Disk::open(disk.space.directory.root(), 100, Amount::Percent(100.0));
    assert!(disk.space.trim());
    assert!(disk.held().is_empty());
    assert!(disk.put(2, 10) && !disk.put(3, 11));

    disk.space = Disk::open(disk.space.directory.root(), 1 << 20, Amount::Percent(100.0));
    assert!(disk.space.admit(LEAST_LIMIT + 1).is_err());
}

#[test]
fn a_cap_lowered_below_the_pins_still_holds() {
    let mut disk = Disk::new(10);
    for id in [0, 1] {
        disk.pin(id, 4);
        assert!(disk.put(id, 4));
    }
    disk.space.write_uses();

    disk.space = Disk::open(disk.space.directory.root(), 6, Amount::Bytes(0));
    assert!(disk.space.trim());
    assert_eq!(disk.held(), [1]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(7439), failure_persistence: None, ..Default::default() })]

    #[test]
    fn eviction_is_that_of_a_plain_lru_list(steps in prop::collection::vec((0..12u8, 1..14u64, 0..8), 1..60)) {
        let mut disk = Disk::new(12);
        let mut model = VecDeque::<(u8, u64)>::new();
        for (id, blocks, restart) in steps {
            if let Some(entry) = model.iter().position(|entry| entry.0 == id).and_then(|at| model.remove(at)) {
                disk.space.touch(&key(id));
                model.push_back(entry);
            } else if disk.put(id, blocks) {
                model.push_back((id, blocks));
                while model.iter().map(|entry| entry.1).sum::<u64>() > 12 {
                    model.pop_front();
                }
            } else {
                prop_assert!(blocks > 12);
            }
            if restart == 0 {
                disk.space.write_uses();
                disk.space = Disk::open(disk.space.directory.root(), 12, Amount::Bytes(0));
            }
            let mut expected: Vec<u8> = model.iter().map(|entry| entry.0).collect();
            expected.sort();
            prop_assert_eq!(disk.held(), expected);
            prop_assert_eq!(disk.space.usage().stored, model.iter().map(|entry| entry.1 * BLOCK).sum::<u64>());
        }
    }
}
