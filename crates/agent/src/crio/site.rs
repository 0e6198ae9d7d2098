//! The directories in which layers are extracted. They lie among the library's own staging directories, which are on the
//! layers' mount, and like those each has a lock. So the library or the next agent removes one whose agent has died.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use nearpull_admin::Declined;
use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::store::Store;

const PREFIX: &str = "nearpull-";
const LOCK: &str = "staging.lock";

pub struct Sites {
    /// Every site of this process starts with it. Opening the lock of one would give that lock up.
    own_prefix: String,
    open: Mutex<HashMap<String, Weak<Directory>>>,
}

/// It is removed when the last of these is dropped.
#[derive(Clone)]
pub struct OpenSite(Arc<Directory>);

struct Directory {
    key: String,
    layers: PathBuf,
    lock: File,
}

impl Default for Sites {
    fn default() -> Self {
        Self { own_prefix: format!("{PREFIX}{:08x}-", fastrand::u32(..)), open: Mutex::default() }
    }
}

impl Sites {
    pub async fn create(&self, store: &Store) -> Result<OpenSite, Declined> {
        let key = format!("{}{:016x}", self.own_prefix, fastrand::u64(..));
        let create = move |store: Store| {
            let layers = store.layers_dir().join("staging").join(&key).join("layers");
            DirBuilder::new().recursive(true).mode(0o700).create(&layers)?;
            Ok(Arc::new(Directory { key, lock: lock(&layers.with_file_name(LOCK))?, layers }))
        };
        let site = store.run(create).await?;
        let mut open = self.open.lock();
        open.retain(|_, site| site.strong_count() > 0);
        open.insert(site.key.clone(), Arc::downgrade(&site));
        Ok(OpenSite(site))
    }

    pub fn find(&self, key: &str) -> Option<OpenSite> {
        self.open.lock().get(key)?.upgrade().map(OpenSite)
    }

    pub async fn sweep(&self, store: &Store) {
        let own_prefix = self.own_prefix.clone();
        let sweep = move |store: Store| {
            for site in fs::read_dir(store.layers_dir().join("staging"))?.flatten() {
                let name = site.file_name().display().to_string();
                if name.starts_with(PREFIX)
                    && !name.starts_with(&own_prefix)
                    && let Ok(_lock) = lock(&site.path().join(LOCK))
                {
                    fs::remove_dir_all(site.path())?;
                }
            }
            Ok(())
        };
        let _ = store.run(sweep).await;
    }
}

fn lock(path: &Path) -> io::Result<File> {
    let file = File::options().append(true).create(true).open(path)?;
    fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

impl OpenSite {
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// Old versions of the library remove every staging directory when they shut down.
    pub fn is_intact(&self) -> bool {
        self.0.lock.metadata().is_ok_and(|lock| lock.nlink() > 0)
    }
}

impl AsRef<Path> for OpenSite {
    fn as_ref(&self) -> &Path {
        &self.0.layers
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if let (Some(site), Ok(runtime)) =
            (self.layers.parent().map(PathBuf::from), tokio::runtime::Handle::try_current())
        {
            // Its layers remove their own directories at the same time, which can fail a first try.
            runtime.spawn_blocking(move || fs::remove_dir_all(&site).or_else(|_| fs::remove_dir_all(&site)));
        }
    }
}
