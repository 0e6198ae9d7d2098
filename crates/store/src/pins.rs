//! Pins: lists of files that eviction passes over. Each is a small JSON file.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use bytesize::ByteSize;
use nearpull_oci::{Digest, ImageRef, Platform};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    Key,
    directory::{Directory, PINS},
    key::Kind,
    scan::{entries, on_disk},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub image: ImageRef,
    pub platform: Platform,
    /// Who wants it, so that the agent's lists and an operator's pins do not undo each other.
    pub owner: String,
    /// What the image resolved to.
    pub digest: Digest,
    /// With their sizes. They need not be stored yet.
    pub files: Vec<(Key, u64)>,
}

impl Pin {
    /// Of the config and the layers.
    pub fn size(&self) -> u64 {
        self.files
            .iter()
            .filter(|(key, _)| key.kind == Kind::Blob)
            .fold(0, |sum, (_, size)| sum.saturating_add(*size))
    }

    fn subject(&self) -> (&ImageRef, &Platform, &str) {
        (&self.image, &self.platform, &self.owner)
    }

    fn path(&self) -> PathBuf {
        let (image, platform, owner) = self.subject();
        Path::new(PINS).join(Digest::sha256(format!("{image} {platform} {owner}").as_bytes()).hex() + ".json")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("together with the pinned images it takes {}, and the cache's max_size is {}", ByteSize(*needed), ByteSize(*cap))]
    OverCap { needed: u64, cap: u64 },
    #[error("cannot store the pin: {0}")]
    Disk(#[from] io::Error),
}

/// The pins at one moment.
#[derive(Default)]
pub struct Pinned {
    pub pins: Vec<Pin>,
    /// A file that several pins share counts once.
    pub bytes: u64,
    files: HashMap<Key, u64>,
}

impl Pinned {
    fn new(pins: Vec<Pin>) -> Self {
        let files: HashMap<Key, u64> = pins.iter().flat_map(|pin| &pin.files).cloned().collect();
        Self {
            pins,
            bytes: files.values().fold(0, |sum: u64, size| sum.saturating_add(on_disk(*size))),
            files,
        }
    }

    pub fn protects(&self, key: &Key) -> bool {
        self.files.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.files.keys()
    }
}

/// Every method blocks.
pub struct Pins {
    directory: Arc<Directory>,
    /// With the directory's modification time, which shows what another process has changed.
    loaded: Mutex<Option<(Option<SystemTime>, Arc<Pinned>)>>,
    changing: Mutex<()>,
}

impl Pins {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self { directory, loaded: Mutex::default(), changing: Mutex::default() }
    }

    pub fn current(&self) -> io::Result<Arc<Pinned>> {
        let dir = self.directory.path(PINS)?;
        let mut loaded = self.loaded.lock();
        let changed = fs::metadata(&dir).and_then(|dir| dir.modified()).ok();
        if let Some((_, pinned)) = loaded.as_ref().filter(|(seen, _)| *seen == changed) {
            return Ok(pinned.clone());
        }
        let mut pins = Vec::new();
        for file in entries(fs::read_dir(dir))? {
            match serde_json::from_slice(&fs::read(file.path())?) {
                Ok(pin) => pins.push(pin),
                Err(error) => tracing::warn!(file = %file.path().display(), %error, "ignoring a damaged pin"),
            }
        }
        Ok(loaded.insert((changed, Arc::new(Pinned::new(pins)))).1.clone())
    }

    pub fn check(&self, pin: &Pin, cap: u64) -> Result<(), PinError> {
        let current = self.current()?;
        let others = current.pins.iter().filter(|other| other.subject() != pin.subject());
        let needed = Pinned::new(others.chain([pin]).cloned().collect()).bytes;
        if needed > cap { Err(PinError::OverCap { needed, cap }) } else { Ok(()) }
    }

    /// Adds a pin, or moves the one with the same image, platform and owner.
    pub fn add(&self, pin: &Pin, cap: u64) -> Result<(), PinError> {
        let _changing = self.changing.lock();
        if self.current()?.pins.contains(pin) {
            return Ok(());
        }
        self.check(pin, cap)?;
        let (file, staged) =
            self.directory.stage_bytes(&serde_json::to_vec(pin).map_err(io::Error::from)?)?.into_parts();
        // Unlike all else here, a pin cannot be fetched again.
        file.sync_data()?;
        self.directory.place(staged, &pin.path())?;
        *self.loaded.lock() = None;
        Ok(())
    }

    pub fn remove(&self, pin: &Pin) -> io::Result<()> {
        let _changing = self.changing.lock();
        fs::remove_file(self.directory.path(pin.path())?)?;
        *self.loaded.lock() = None;
        Ok(())
    }
}
