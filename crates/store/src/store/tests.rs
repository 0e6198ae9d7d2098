use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use nearpull_oci::{Digest, Name};
use tempfile::TempDir;

use nearpull_policy::{Record, RecordKey, Status, Visibility};

use super::*;
use crate::Verifier;

const CONTENT: &[u8] = b"a layer";
const SIZE: u64 = CONTENT.len() as u64;

fn open(dir: &Path) -> Store {
    Store::open(Settings {
        dir: dir.into(),
        max_size: Amount::Bytes(1 << 20),
        min_free: Amount::Bytes(0),
        kept: Default::default(),
    })
    .unwrap()
}

fn name() -> Name {
    "registry.example:5000/org/app".parse().unwrap()
}

fn key() -> Key {
    Key::blob(&name().registry, &Digest::sha256(CONTENT))
}

async fn put(store: &Store) {
    let staging = store.stage(&key(), SIZE, crate::Room::Cache).await.unwrap();
    staging.write(2, vec![CONTENT[2..4].into(), CONTENT[4..].into()]).await.unwrap();
    staging.write(0, vec![CONTENT[..2].into()]).await.unwrap();
    let verifier = staging.hash(Verifier::new(key().digest()), SIZE).await.unwrap();
    staging.commit(verifier.finish().unwrap()).await.unwrap();
}

/// Format 1, spelled out: what a release has stored must open in every later one.
#[tokio::test]
async fn a_directory_of_format_1_opens_whole() {
    let dir = TempDir::new().unwrap();
    let manifest = br#"{"schemaVersion":2}"#;
    let (blob, digest) = (Digest::sha256(CONTENT), Digest::sha256(manifest));
    let write = |kind: &str, subject: &[u8], content: &[u8]| {
        let directory = dir.path().join("v1").join(kind).join("registry.example_5000");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(format!("sha256-{}", Digest::sha256(subject).hex())), content).unwrap();
    };
    let note = |kind: &str, subject: String, fields: String| {
        write(
            kind,
            subject.as_bytes(),
            format!(r#"{{"name":"registry.example:5000/org/app",{fields}}}"#).as_bytes(),
        );
    };
    write("blobs", CONTENT, CONTENT);
    write("manifests", manifest, b"a/b\n{\"schemaVersion\":2}");
    note("public", "org/app".into(), r#""checked":{"secs_since_epoch":5,"nanos_since_epoch":0}"#.into());
    note("blob-links", format!("org/app@{blob}"), format!(r#""digest":"{blob}","size":7"#));
    note("manifest-links", format!("org/app@{digest}"), format!(r#""digest":"{digest}""#));
    note(
        "tags",
        "org/app:v1 15".into(),
        format!(r#""tag":"v1","accept":15,"digest":"{digest}","media_type":"a/b","size":19"#),
    );
    let pin = format!(
        r#"{{"image":"registry.example:5000/org/app:v1","platform":"linux/amd64","owner":"cli","digest":"{digest}",
            "files":[[{{"kind":"blob","registry":"registry.example:5000","digest":"{blob}"}},7]]}}"#
    );
    fs::create_dir(dir.path().join("v1/pins")).unwrap();
    let subject = Digest::sha256(b"registry.example:5000/org/app:v1 linux/amd64 cli");
    fs::write(dir.path().join(format!("v1/pins/{}.json", subject.hex())), pin).unwrap();
    fs::write(dir.path().join("format"), "1\n").unwrap();

    let store = open(dir.path());
    assert_eq!(store.blob(&key(), Some(SIZE)).await.unwrap().read(0..SIZE).await.unwrap(), CONTENT);
    assert_eq!(store.manifest(&Key::manifest(&name().registry, &digest)).await.unwrap().media_type(), "a/b");
    let names = store.known_names().await.unwrap();
    assert!(names.len() == 2 && names.iter().all(|it| it.digest.as_ref() == Some(&digest)));
    for key in
        names.into_iter().map(|it| it.key).chain([RecordKey::Repository, RecordKey::Blob(blob.clone())])
    {
        assert!(
            store.last_use(&Key::confirmation(&name(), &key)).await.is_some(),
            "{key} is not where it was"
        );
        assert!(store.confirmation(&name(), &key).await.is_none(), "{key} has no proof");
    }
    assert_eq!(store.remove(vec![key()]).await.unwrap(), 0);
    store.unpin(store.pins().await.unwrap().remove(0)).await.unwrap();
    assert_eq!(store.remove(vec![key()]).await.unwrap(), 4096);
}

#[tokio::test]
async fn only_a_sealed_blob_is_trusted_after_a_reboot() {
    let dir = TempDir::new().unwrap();
    let store = open(dir.path());
    put(&store).await;
    store.flush().await.unwrap();
    let file = File::open(dir.path().join("v1").join(key().path())).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert!(open(dir.path()).blob(&key(), Some(SIZE)).await.is_some());

    file.set_permissions(Permissions::from_mode(0o600)).unwrap();
    assert!(open(dir.path()).blob(&key(), Some(SIZE)).await.is_none());
}

#[tokio::test]
async fn an_altered_blob_is_a_miss_though_it_was_served_before() {
    let dir = TempDir::new().unwrap();
    let store = open(dir.path());
    for altered in [&b"a lAyer"[..], b"a l"] {
        put(&store).await;
        assert!(store.blob(&key(), Some(SIZE)).await.is_some());
        let path = dir.path().join("v1").join(key().path());
        fs::write(&path, altered).unwrap();
        // Coarse file times could hide a write that follows the commit this closely.
        File::open(path).unwrap().set_modified(SystemTime::now() + Duration::from_secs(1)).unwrap();
        assert!(store.blob(&key(), Some(SIZE)).await.is_none());
    }
    assert_eq!(store.damaged(), 2);
}

#[tokio::test]
async fn a_withdrawn_record_is_gone_at_once_and_for_the_next_process() {
    let dir = TempDir::new().unwrap();
    let (store, key) = (open(dir.path()), RecordKey::Repository);
    let record = Record::own(&name(), key.clone(), Status::Present, Visibility::Anyone, SystemTime::now());
    store.put_confirmation(Confirmation { record, size: None });
    store.flush().await.unwrap();
    assert!(open(dir.path()).confirmation(&name(), &key).await.is_some());

    store.withdraw_confirmation(&name(), &key);
    assert!(store.confirmation(&name(), &key).await.is_none());
    store.flush().await.unwrap();
    assert!(open(dir.path()).confirmation(&name(), &key).await.is_none());
}

#[tokio::test]
async fn a_sweep_clears_only_the_staging_files_of_dead_processes() {
    let dir = TempDir::new().unwrap();
    let store = open(dir.path());
    let running = store.stage(&key(), SIZE, crate::Room::Cache).await.unwrap();
    running.write(0, vec![CONTENT.into()]).await.unwrap();
    fs::write(dir.path().join("v1/staging/leftover"), "half").unwrap();
    assert_eq!(
        Directory::new(dir.path().into())
            .sweep("staging")
            .locked
            .iter()
            .filter(|size| **size == SIZE)
            .count(),
        1
    );
    assert!(
        fs::read_dir(dir.path().join("v1/staging"))
            .unwrap()
            .flatten()
            .any(|file| file.file_name() != "leftover")
    );
    while dir.path().join("v1/staging/leftover").exists() {
        tokio::task::yield_now().await;
    }
}
