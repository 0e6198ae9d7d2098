//! Where containers/storage differs from containerd. What it would refuse, or what would take more rules to match than
//! real images need, is declined.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
};

use super::path::{self, OPAQUE, WHITEOUT};
use crate::{
    Reason,
    archive::{Entry, Kind},
    declined::Result,
    protocol::{RootAttributes, StorageFacts},
};

const MOST_OWNERS: usize = 500;
const MOST_REMEMBERED: usize = 1 << 18;
/// It leaves a file the label that its directory passes on.
const SELINUX: &[u8] = b"security.selinux";

#[derive(Default)]
pub struct StorageRules {
    pub facts: StorageFacts,
    /// Hashes of the paths whose file does not show whether they have been listed: the root, opaque markers, and parents.
    listed: HashSet<u64>,
    unlisted: HashSet<u64>,
    hasher: RandomState,
}

pub fn listed_twice() -> crate::Declined {
    Reason::Unsupported.because("containers/storage refuses a layer that lists a path twice")
}

impl StorageRules {
    /// Judges an entry before it is applied, and takes from it what the library would ignore.
    pub fn admit(&mut self, entry: &mut Entry, path: &[u8]) -> Result<()> {
        entry.attributes.xattrs.retain(|(name, _)| name != SELINUX);
        let (name, attributes) = (path::split(path).1, &entry.attributes);
        let is_whiteout = name.starts_with(WHITEOUT);
        let is_special = |name: &[u8]| name.starts_with(b"trusted.") || name.starts_with(b"system.");
        let oddity = if entry.has_odd_size || (is_whiteout && entry.size > 0) {
            Some("is sparse, is a global header, or has a size that it should not")
        } else if entry.has_odd_time && matches!(entry.kind, Kind::Symlink(_)) {
            Some("is a symlink with a time out of range")
        } else if entry.name.is_empty() || path::names(&entry.name).any(|name| name == b"..") {
            Some("has no name, or one with \"..\"")
        } else if attributes.xattrs.iter().any(|(name, _)| is_special(name))
            || (!attributes.xattrs.is_empty()
                && !matches!(entry.kind, Kind::File | Kind::Directory | Kind::HardLink(_)))
        {
            Some("has unusual extended attributes")
        } else {
            None
        };
        if let Some(oddity) = oddity {
            return Err(Reason::Unsupported.because(format_args!("an entry {oddity}")));
        }
        if !is_whiteout {
            self.facts.uids.insert(attributes.uid);
            self.facts.gids.insert(attributes.gid);
        }
        if self.facts.uids.len().max(self.facts.gids.len()) > MOST_OWNERS
            || self.listed.len() + self.unlisted.len() > MOST_REMEMBERED
        {
            return Err(Reason::TooLarge
                .because("the layer has too many owners, opaque directories or unlisted parents"));
        }
        if (name.is_empty() || name == OPAQUE) && !self.listed.insert(self.hasher.hash_one(path)) {
            return Err(listed_twice());
        }
        // It ignores the root under the name ".", and applies it under "/".
        if name.is_empty() && entry.name.starts_with(b"/") {
            if entry.kind != Kind::Directory || attributes.mode & 0o2000 != 0 || !attributes.xattrs.is_empty()
            {
                return Err(Reason::Unsupported.because("the entry for the root is unusual"));
            }
            self.facts.root =
                Some(RootAttributes { uid: attributes.uid, gid: attributes.gid, mode: attributes.mode });
        }
        Ok(())
    }

    pub fn note_unlisted(&mut self, path: &[u8]) {
        self.unlisted.insert(self.hasher.hash_one(path));
    }

    /// Whether a directory that exists was only made as a parent, so that this is its first entry.
    pub fn was_unlisted(&mut self, path: &[u8]) -> bool {
        self.unlisted.remove(&self.hasher.hash_one(path))
    }
}
