//! Writes a layer's [recipe](crate::recipe). A layer is extracted all the same if that fails.

use std::{
    fs::File,
    io::Write,
    time::{Duration, Instant},
};

use crate::{
    MIB,
    recipe::{LONGEST_STEP, Step},
};

/// Peers that follow the layer wait for the next steps no longer than this.
const PUBLISH_EVERY: Duration = Duration::from_millis(50);
const PUBLISH_AFTER: usize = MIB as usize;
const MOST_UNPUBLISHED: usize = 8 * MIB as usize;
/// A recipe may take this much of the disk, and an eighth of the blob's size.
const FREE_SIZE: u64 = 64 * MIB;

pub struct Recorder {
    /// Absent once it has been abandoned.
    file: Option<File>,
    /// Steps whose pieces may not be in their files yet.
    unpublished: Vec<u8>,
    published: Instant,
    room: u64,
}

impl Recorder {
    pub fn new(file: File, blob_size: u64) -> Self {
        Self {
            file: Some(file),
            unpublished: Vec::new(),
            published: Instant::now(),
            room: FREE_SIZE + blob_size / 8,
        }
    }

    pub fn literal(&mut self, bytes: &[u8]) {
        bytes.chunks(LONGEST_STEP).for_each(|part| self.add(Step::Literal(part)));
    }

    pub fn file(&mut self, path: &[u8]) {
        self.add(Step::File(path));
    }

    pub fn content(&mut self, offset: u64, bytes: &[u8]) {
        self.add(Step::Piece { offset, length: bytes.len() as u32, crc: crc32fast::hash(bytes) });
    }

    pub fn is_due(&self) -> bool {
        self.file.is_some()
            && (self.unpublished.len() > PUBLISH_AFTER || self.published.elapsed() > PUBLISH_EVERY)
    }

    /// Every piece so far must be in its file.
    pub fn publish(&mut self) {
        let steps = std::mem::take(&mut self.unpublished);
        self.published = Instant::now();
        match self.room.checked_sub(steps.len() as u64) {
            Some(room) => {
                self.room = room;
                self.file.take_if(|file| file.write_all(&steps).is_err());
            }
            None => self.abandon(),
        }
    }

    pub fn abandon(&mut self) {
        self.unpublished.clear();
        if let Some(mut file) = self.file.take() {
            Step::Abandoned.encode(&mut self.unpublished);
            let _ = file.write_all(&self.unpublished);
        }
    }

    /// Returns whether it is whole. Its last step is the parent's to add.
    pub fn finish(mut self) -> bool {
        self.publish();
        self.file.is_some()
    }

    fn add(&mut self, step: Step<'_>) {
        if self.unpublished.len() > MOST_UNPUBLISHED {
            self.abandon();
        } else if self.file.is_some() {
            step.encode(&mut self.unpublished);
        }
    }
}
