//! The directory in which a layer lies until it is handed over.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::declined::{Attempt, Result};

/// Holds the layer's root and what the child writes about it. Only its owner can enter it, since an image may contain
/// setuid programs and devices. It is removed when dropped.
#[derive(Debug)]
pub struct Staging {
    directory: PathBuf,
    root: PathBuf,
}

impl Staging {
    pub fn create(parent: &Path) -> Result<Self> {
        let create = || {
            let mut builder = tempfile::Builder::new();
            builder.prefix("layer-").permissions(Permissions::from_mode(0o700));
            let directory = builder.tempdir_in(parent)?.keep();
            let staging = Self { root: directory.join("fs"), directory };
            fs::create_dir(&staging.root)?;
            fs::set_permissions(&staging.root, Permissions::from_mode(0o755)).map(|()| staging)
        };
        create().or_cannot(format_args!("create a directory in {}", parent.display()))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn beside_root(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let directory = std::mem::take(&mut self.directory);
        in_background(move || match fs::remove_dir_all(&directory) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!(directory = %directory.display(), %error, "cannot remove a staging directory");
            }
            _ => {}
        });
    }
}

/// Keeps blocking work off the async runtime's thread, if this is one.
pub fn in_background(work: impl FnOnce() + Send + 'static) {
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn_blocking(work)),
        Err(_) => work(),
    }
}
