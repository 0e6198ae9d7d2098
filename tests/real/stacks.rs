//! Seeded stacks of layers. They draw on few names, so that entries meet each other within and across layers.

#[path = "stacks/features.rs"]
mod features;
#[path = "stacks/tree.rs"]
pub mod tree;

use std::ops::Range;

use nearpull_testkit::{Blob, Compression, Dialect, Layer, Random, TarEntry, tar};

pub use self::features::{FEATURES, ORDINARY};
use self::features::{Feature, HAZARDS};

/// So many, unless the variable `LAYER_SEEDS` names others.
pub fn seeds(count: u64) -> Range<u64> {
    let seeds = std::env::var("LAYER_SEEDS").unwrap_or(format!("0..{count}"));
    let (start, end) = seeds.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

pub struct Stack {
    pub layers: Vec<Layer>,
    /// The names of what each layer has.
    pub features: Vec<Vec<&'static str>>,
    /// Every other stack is one that an image builder might write. We must accept it.
    pub may_be_declined: bool,
}

impl Stack {
    pub fn generate(seed: u64) -> Self {
        Self::of(seed, FEATURES, seed % 2 == 1)
    }

    pub fn of(seed: u64, features: &[Feature], may_be_declined: bool) -> Self {
        let mut stack = Self { layers: Vec::new(), features: Vec::new(), may_be_declined };
        let mut random = Random::new(seed);
        for index in 0..2 + random.below(4) {
            let mut draft = Draft {
                random: Random::new(random.number()),
                entries: Vec::new(),
                base: index == 0,
                names: 0,
            };
            let mut names = Vec::new();
            for _ in 0..4 + draft.random.below(16) {
                let is_hazard = stack.may_be_declined && draft.one_in(8);
                let feature = draft.pick(if is_hazard { HAZARDS } else { features });
                (feature.add)(&mut draft);
                names.push(feature.name);
            }
            // What follows the end is ignored, but it gives each layer a snapshot of its own.
            let mut archive = [tar(&draft.entries), format!("{seed} {index}").into()].concat();
            if stack.may_be_declined && draft.one_in(3) {
                draft.disturb_a_header(&mut archive);
            }
            stack.layers.push(draft.compress(archive));
            stack.features.push(names);
        }
        stack
    }
}

/// A layer that is being made up.
pub struct Draft {
    random: Random,
    entries: Vec<TarEntry>,
    base: bool,
    names: u32,
}

impl Draft {
    fn one_in(&mut self, odds: u64) -> bool {
        self.random.below(odds) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len() as u64) as usize].clone()
    }

    /// A path of up to three directories, with a slash after each. The archive may or may not list them.
    fn directory(&mut self) -> String {
        (0..self.random.below(4)).map(|_| self.pick(&["a/", "b/", "c/"])).collect()
    }

    /// A path whose last name no other entry of this layer has, though lower layers may.
    fn new_path(&mut self) -> String {
        self.names += 1;
        format!("{}n{}", self.directory(), self.names)
    }

    fn content(&mut self) -> Vec<u8> {
        let size = self.pick(&[0, 1, 511, 512, 513, 5000, 5000, 300_000]);
        let word = self.random.number().to_le_bytes();
        word[..7].iter().copied().cycle().take(size).collect()
    }

    fn file(&mut self) -> TarEntry {
        let (path, content) = (self.new_path(), self.content());
        self.vary(TarEntry::file(path, content))
    }

    /// Gives the entry some owner, mode, times and dialect.
    fn vary(&mut self, entry: TarEntry) -> TarEntry {
        let ids = [0, 0, 0, 1000, 65534, 3_000_000, 4_294_967_294];
        let times = [0, 1, 1_000_000_000, 1_500_000_000, 4_000_000_000, 9_000_000_000, 10_000_000_000, -5];
        TarEntry {
            owner: (self.pick(&ids), self.pick(&ids)),
            mode: self.pick(&[0, 0o444, 0o600, 0o644, 0o755, 0o777, 0o1777, 0o2775, 0o100_644, 0o40_750]),
            modified: self.pick(&times),
            accessed: self.one_in(3).then(|| self.pick(&times)),
            dialect: self.pick(&[
                Dialect::Pax,
                Dialect::Pax,
                Dialect::Gnu,
                Dialect::Gnu,
                Dialect::Star,
                Dialect::V7,
            ]),
            ..entry
        }
    }

    fn add(&mut self, entry: TarEntry) {
        let entry = self.vary(entry);
        self.entries.push(entry);
    }

    /// Changes a few bytes of a header and repairs its checksum, or else changes a PAX record.
    fn disturb_a_header(&mut self, archive: &mut [u8]) {
        let before = self.random.below(self.entries.len() as u64 + 1) as usize;
        let start: usize = self.entries[..before].iter().map(|entry| entry.bytes().len()).sum();
        let bytes = b"\0\0  0178-+./=\nxgLK5\x80\xff";
        if archive[start + 156] == b'x' && self.one_in(2) {
            archive[start + 512 + self.random.below(30) as usize] = self.pick(bytes);
            return;
        }
        let block = &mut archive[start..start + 512];
        for _ in 0..=self.random.below(2) {
            let (field, length) =
                self.pick(&[(0, 4), (100, 48), (100, 48), (156, 4), (257, 8), (329, 40), (476, 36)]);
            block[field + self.random.below(length) as usize] = self.pick(bytes);
        }
        block[148..156].fill(b' ');
        let signed = self.one_in(2);
        let sum: i32 =
            block.iter().map(|&byte| if signed { byte.cast_signed().into() } else { i32::from(byte) }).sum();
        block[148..155].copy_from_slice(&format!("{sum:06o}\0").as_bytes()[..7]);
    }

    /// In one to three gzip members or zstd frames, which end anywhere.
    fn compress(&mut self, archive: Vec<u8>) -> Layer {
        let compression =
            self.pick(&[Compression::None, Compression::Gzip, Compression::Gzip, Compression::Zstd]);
        let parts = archive.chunks(archive.len().div_ceil(self.pick(&[1, 2, 3])));
        let blob: Vec<_> = parts.flat_map(|part| compression.apply(part)).collect();
        Layer { blob: Blob::of(blob), compression, diff_id: Blob::of(archive).digest().into() }
    }
}
