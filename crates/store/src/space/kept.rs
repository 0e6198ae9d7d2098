//! Which files belong to kept images. A blob's file does not name its repository, so this follows the links.

use std::{collections::HashSet, io};

use nearpull_oci::{Digest, Name, Repositories};
use serde::Deserialize;

use crate::{Key, directory::Directory, key::Kind, scan};

const LONGEST_RECORD_FILE: usize = 64 << 10;

/// What all kinds of record files have in common.
#[derive(Deserialize)]
struct About {
    name: Name,
    digest: Option<Digest>,
}

/// The records about these repositories, and the manifests and blobs that they link.
pub fn files(directory: &Directory, kept: &Repositories) -> io::Result<HashSet<Key>> {
    let mut files = HashSet::new();
    if kept.is_empty() {
        return Ok(files);
    }
    for kind in
        Kind::ALL.into_iter().filter(|kind| !matches!(kind, Kind::Blob | Kind::Checksums | Kind::Manifest))
    {
        scan::visit(directory, kind, |key, _| {
            if !kept.patterns().iter().any(|pattern| pattern.matches_host(&key.registry)) {
                return;
            }
            let bytes = directory.read(&key, LONGEST_RECORD_FILE).unwrap_or_default();
            if let Ok(About { name, digest }) = serde_json::from_slice(&bytes)
                && kept.contains(&name)
            {
                let object = if kind == Kind::BlobLink { Key::blob } else { Key::manifest };
                files.extend(digest.map(|digest| object(&key.registry, &digest)));
                files.insert(key);
            }
        })?;
    }
    Ok(files)
}
