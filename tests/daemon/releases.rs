//! What each release stored opens whole.
//!
//! The directories beside these tests were written by those releases' binaries, and must never be written again by a
//! later one.

mod v0_1;
mod v0_2;

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use nearpull_testkit::{Blob, Client};

/// Git keeps no modes, so this gives the files those that the release gave them.
fn restore(from: &Path, to: &Path) {
    let mode = if from.is_dir() {
        fs::create_dir(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            restore(&entry.path(), &to.join(entry.file_name()));
        }
        0o700
    } else {
        fs::copy(from, to).unwrap();
        if from.ancestors().nth(2).unwrap().ends_with("blobs") { 0o400 } else { 0o600 }
    };
    fs::set_permissions(to, Permissions::from_mode(mode)).unwrap();
}

/// Fetches a manifest and everything under it, checks each against its digest, and returns how many there were.
#[track_caller]
fn fetch_all(client: &Client, reference: &str, digest: &str) -> usize {
    let answer = client.manifest(reference).get();
    assert_eq!(Blob::of(answer.assert_status(200).body.clone()).digest(), digest);
    let manifest = answer.json();
    assert_eq!(manifest["mediaType"], answer.header("content-type"));
    let digests = |key: &str| -> Vec<String> {
        let entries = manifest[key].as_array().cloned().unwrap_or_else(|| vec![manifest[key].clone()]);
        entries.iter().filter_map(|entry| Some(entry["digest"].as_str()?.to_owned())).collect()
    };
    let blobs = [digests("config"), digests("layers")].concat();
    for digest in &blobs {
        let answer = client.path(&format!("blobs/{digest}")).get();
        assert_eq!(Blob::of(answer.assert_status(200).body.clone()).digest(), digest);
    }
    1 + blobs.len()
        + digests("manifests").iter().map(|digest| fetch_all(client, digest, digest)).sum::<usize>()
}
