//! Records, by repository and key.
//!
//! The node's own confirmation has a file to itself. Denials and relayed records are in a list beside it, so that
//! nothing can mistake them for the registry's yes to this node.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::SystemTime,
};

use nearpull_oci::{Digest, Name};
use nearpull_policy::{Record, RecordKey, Status, Verifiers, Visibility};

use super::Store;
use crate::{
    Key,
    record_files::{
        BlobLink, ManifestLink, Proof, Public, RecordFile, RecordList, Seen, Tagged, VerifierList,
    },
    store::janitor::Task,
};

pub struct Confirmation {
    pub record: Record,
    /// Of a blob, as it was when its digest matched.
    pub size: Option<u64>,
}

/// A tag or a manifest that the store has a file about, whether or not that counts as a record.
pub struct KnownName {
    pub name: Name,
    pub key: RecordKey,
    /// The manifest that it leads to. Absent for a denial.
    pub digest: Option<Digest>,
    pub confirmed: Option<SystemTime>,
}

impl Store {
    /// Changes whenever this process writes, withdraws or evicts any record.
    pub fn records_version(&self) -> u64 {
        self.0.memory.version.load(Ordering::Acquire)
    }

    pub async fn confirmation(&self, name: &Name, key: &RecordKey) -> Option<Confirmation> {
        let file = Key::confirmation(name, key);
        let (status, Seen { by, at }, size) = match key {
            RecordKey::Repository => {
                let public = self.read_record::<Public>(&file).await?;
                let status = match public.proof? {
                    Proof::Manifest => Status::Present,
                    Proof::Blobs => Status::ServesBlobs,
                };
                (status, Seen { by: Visibility::Anyone, at: Some(public.checked) }, None)
            }
            RecordKey::Manifest(_) => {
                (Status::Present, self.read_record::<ManifestLink>(&file).await?.seen?, None)
            }
            RecordKey::Blob(_) => {
                let link = self.read_record::<BlobLink>(&file).await?;
                (Status::Present, link.seen?, Some(link.size))
            }
            RecordKey::Tag { .. } => {
                let tagged = self.read_record::<Tagged>(&file).await?;
                let Tagged { digest, media_type, size, checked, .. } = &*tagged;
                // A tag is as private as its manifest.
                let link = Key::confirmation(name, &RecordKey::Manifest(digest.clone()));
                let seen = self.read_record::<ManifestLink>(&link).await.and_then(|link| link.seen);
                let status = Status::ResolvesTo {
                    digest: digest.clone(),
                    media_type: media_type.clone(),
                    size: *size,
                };
                (status, Seen { by: seen.map_or(Visibility::Node, |it| it.by), at: Some((*checked)?) }, None)
            }
        };
        let record = Record {
            name: name.clone(),
            key: key.clone(),
            status,
            visibility: by,
            at,
            is_relayed: at.is_none(),
        };
        Some(Confirmation { record, size })
    }

    /// Stores the node's own confirmation, or one that came with an object. Any other record belongs in the list.
    pub fn put_confirmation(&self, Confirmation { record, size }: Confirmation) {
        let Record { name, key, status, visibility: by, at, .. } = record;
        let seen = Some(Seen { by, at });
        match (key, status, at, size) {
            (RecordKey::Repository, Status::Present, Some(checked), _) => {
                self.write_record(Public { name, checked, proof: Some(Proof::Manifest) });
            }
            (RecordKey::Repository, Status::ServesBlobs, Some(checked), _) => {
                self.write_record(Public { name, checked, proof: Some(Proof::Blobs) });
            }
            (RecordKey::Manifest(digest), Status::Present, ..) => {
                self.write_record(ManifestLink { name, digest, seen })
            }
            (RecordKey::Blob(digest), Status::Present, _, Some(size)) => {
                self.write_record(BlobLink { name, digest, size, seen });
            }
            (RecordKey::Tag { tag, accept }, Status::ResolvesTo { digest, media_type, size }, checked, _) => {
                self.write_record(Tagged { name, tag, accept, digest, media_type, size, checked });
            }
            _ => {}
        }
    }

    /// This holds at once, and for this process even if the disk refuses.
    pub fn withdraw_confirmation(&self, name: &Name, key: &RecordKey) {
        self.withdraw(Key::confirmation(name, key));
    }

    /// The denials and the relayed records on `key`.
    pub async fn record_list(&self, name: &Name, key: &RecordKey) -> Vec<Record> {
        let list = self.read_record::<RecordList>(&Key::record_list(name, key)).await;
        list.map(|list| list.records.clone()).unwrap_or_default()
    }

    pub fn put_record_list(&self, name: &Name, key: &RecordKey, records: Vec<Record>) {
        match records.is_empty() {
            true => self.withdraw(Key::record_list(name, key)),
            false => self.write_record(RecordList { name: name.clone(), key: key.clone(), records }),
        }
    }

    pub async fn verifiers(&self, name: &Name) -> Verifiers {
        let list = self.read_record::<VerifierList>(&Key::verifiers(name)).await;
        list.map(|list| list.verifiers.clone()).unwrap_or_default()
    }

    pub fn put_verifiers(&self, name: &Name, verifiers: Verifiers) {
        self.write_record(VerifierList { name: name.clone(), verifiers });
    }

    /// This reads every such file, so it is not for a pull's path.
    pub async fn known_names(&self) -> io::Result<Vec<KnownName>> {
        let mut all = Vec::new();
        let mut add = |name, key, digest, confirmed| all.push(KnownName { name, key, digest, confirmed });
        for Tagged { name, tag, accept, digest, checked, .. } in self.record_files().await? {
            add(name, RecordKey::Tag { tag, accept }, Some(digest), checked);
        }
        for ManifestLink { name, digest, seen } in self.record_files().await? {
            add(name, RecordKey::Manifest(digest.clone()), Some(digest), seen.and_then(|it| it.at));
        }
        let lists = self.record_files::<RecordList>().await?;
        for Record { name, key, status, at, .. } in lists.into_iter().flat_map(|list| list.records) {
            match (key.clone(), status) {
                (RecordKey::Repository | RecordKey::Blob(_), _) => {}
                (_, Status::ResolvesTo { digest, .. }) | (RecordKey::Manifest(digest), Status::Present) => {
                    add(name, key, Some(digest), at);
                }
                _ => add(name, key, None, None),
            }
        }
        Ok(all)
    }

    async fn read_record<F: RecordFile>(&self, file: &Key) -> Option<Arc<F>> {
        self.read_small(file, F::decode).await.inspect(|_| self.0.space.touch(file))
    }

    fn write_record(&self, file: impl RecordFile) {
        if let Ok(bytes) = serde_json::to_vec(&file) {
            self.0.write_small(file.key(), Arc::new(file), bytes);
        }
    }

    fn withdraw(&self, file: Key) {
        self.0.memory.change_small(|small| small.put(file.clone(), None, 0));
        self.0.tasks.send(Task::Remove(file));
    }
}
