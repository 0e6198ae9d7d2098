//! Which records may pass between nodes, and through the bucket.

use std::time::SystemTime;

use nearpull_oci::{MAX_MANIFEST_SIZE, Name};

use crate::{Record, RecordKey, Status, Visibility};

const LONGEST_MEDIA_TYPE: usize = 255;

/// Whether a record that has come in answer to a question about `key` counts for anything.
pub fn is_admissible(record: &Record, name: &Name, key: &RecordKey, is_kept: bool, now: SystemTime) -> bool {
    let is_well_formed = match (&record.key, &record.status) {
        (RecordKey::Repository, Status::Present | Status::Refused) => record.visibility == Visibility::Anyone,
        (RecordKey::Repository, _) | (RecordKey::Tag { .. }, Status::Present) => false,
        (RecordKey::Tag { .. }, Status::ResolvesTo { media_type, size, .. }) => {
            (1..=MAX_MANIFEST_SIZE as u64).contains(size)
                && media_type.len() <= LONGEST_MEDIA_TYPE
                && !media_type.contains(char::is_control)
        }
        (_, status) => !matches!(status, Status::ResolvesTo { .. }),
    };
    is_well_formed
        && record.name == *name
        && (record.key == *key || record.key == RecordKey::Repository)
        && record.at <= Some(now)
        && may_relay(record, is_kept)
}

/// A relayed record goes no further, with two exceptions. A kept image must outlive the nodes that asked the registry.
/// And most nodes have their blobs from a peer, so few have asked about those themselves.
pub fn may_relay(record: &Record, is_kept: bool) -> bool {
    match record.is_relayed {
        true => is_kept || record.key.is_blob(),
        false => record.at.is_some() && record.status != Status::ServesBlobs,
    }
}
