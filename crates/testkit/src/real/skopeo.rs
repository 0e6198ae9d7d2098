use std::{fs, path::PathBuf};

use serde_json::json;
use tempfile::TempDir;

use super::{
    Distribution,
    sandbox::{Sandbox, command, lab_path},
};
use crate::{Blob, Image};

/// skopeo, which has CRI-O's pull code, with no login and no policy of the machine's.
pub struct Skopeo(TempDir, PathBuf);

impl Skopeo {
    pub fn new(_: &Sandbox) -> Self {
        Self(TempDir::new().unwrap(), "skopeo".into())
    }

    /// A recent one, which has sigstore.
    pub fn recent(_: &Sandbox) -> Self {
        Self(TempDir::new().unwrap(), lab_path("containers/bin/skopeo"))
    }

    /// What it printed, or what it said was wrong.
    pub fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let mut skopeo = command(&self.1);
        skopeo.env("HOME", self.0.path()).env("XDG_RUNTIME_DIR", self.0.path());
        // As root it would remember blobs in the machine's /var/lib/containers.
        skopeo.env("_CONTAINERS_ROOTLESS_UID", "1");
        let output = skopeo.args(["--insecure-policy", "--command-timeout=90s"]).args(arguments).output();
        let output = output.expect("cannot run skopeo");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Pushes every platform of the image as `name`, which has a tag.
    pub fn push(&self, image: &Image, registry: &Distribution, name: &str, flags: &[&str]) {
        let layout = TempDir::new().unwrap();
        let blobs = layout.path().join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        for blob in contents(image) {
            fs::write(blobs.join(file_name(blob)), blob.bytes()).unwrap();
        }
        let index = json!({ "schemaVersion": 2, "manifests": [image.root().descriptor()] });
        fs::write(layout.path().join("index.json"), index.to_string()).unwrap();
        fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        let (from, to) =
            (format!("oci:{}", layout.path().display()), format!("docker://{}/{name}", registry.address()));
        let copy = ["copy", "--all", "--preserve-digests", "--dest-tls-verify=false", &from, &to];
        self.run(&[&copy, flags].concat()).unwrap();
    }

    /// Pulls every platform of `reference`, which must be `image` byte for byte.
    pub fn pull(&self, reference: &str, image: &Image) -> Result<(), String> {
        let layout = TempDir::new().unwrap();
        let (from, to) = (format!("docker://{reference}"), format!("oci:{}", layout.path().display()));
        self.run(&["copy", "--all", "--preserve-digests", "--src-tls-verify=false", &from, &to])?;
        for blob in contents(image) {
            let file = layout.path().join("blobs/sha256").join(file_name(blob));
            assert!(fs::read(file).unwrap() == blob.bytes(), "{blob:?}");
        }
        Ok(())
    }
}

fn contents(image: &Image) -> impl Iterator<Item = &Blob> {
    let platforms = image.foreign.iter().chain([image]);
    platforms.flat_map(|image| image.blobs().chain([&image.manifest.content])).chain([&image.root().content])
}

fn file_name(blob: &Blob) -> &str {
    blob.digest().trim_start_matches("sha256:")
}
