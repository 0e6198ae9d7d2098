use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
    time::Duration,
};

use crate::{Error, lock::lock_within};

/// The cache as a directory on the node. A slip in a path must not give away or delete other data, so only the
/// proxy's own names in it are touched.
pub struct CacheDirectory<'a> {
    path: &'a Path,
    names: &'a [&'a str],
}

impl<'a> CacheDirectory<'a> {
    /// `names` are the entries that the proxy makes at the top.
    pub fn new(path: &'a Path, names: &'a [&'a str]) -> Self {
        Self { path, names }
    }

    /// Makes `user` the owner. The directory itself changes last, so that an interrupted run is repeated.
    pub fn hand_over(&self, user: u32) -> Result<(), Error> {
        let failed = Error::io("hand over", self.path);
        fs::create_dir_all(self.path).map_err(&failed)?;
        let path = self.path.canonicalize().map_err(&failed)?;
        if path.metadata().map_err(&failed)?.uid() == user {
            return Ok(());
        }
        for entry in fs::read_dir(&path).map_err(&failed)? {
            let name = entry.map_err(&failed)?.file_name();
            if name != "lost+found" && !self.names.iter().any(|ours| name == *ours) {
                return Err(Error::SharedDirectory { path, name });
            }
        }
        let give_all = || {
            self.names.iter().try_for_each(|name| unless_missing(give(&path.join(name), user)))?;
            // Without CAP_FOWNER, even root may change the mode only of what it owns.
            lchown(&path, Some(rustix::process::geteuid().as_raw()), None)?;
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
            lchown(&path, Some(user), Some(user))
        };
        give_all().map_err(failed)
    }

    /// Deletes the cache, once every proxy and agent has let go of its lock in `run/`.
    pub fn purge(&self, time_limit: Duration) -> Result<(), Error> {
        let purge = || {
            let mut held = Vec::new();
            for entry in fs::read_dir(self.path.join("run"))? {
                let path = entry?.path();
                if path.extension().is_some_and(|extension| extension == "lock") {
                    held.push(lock_within(File::open(path)?, time_limit)?);
                }
            }
            // `run` shows that this is a cache at all, so it goes last.
            for name in self.names.iter().filter(|name| **name != "run").chain(&["run"]) {
                let path = self.path.join(name);
                unless_missing(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })?;
            }
            Ok(())
        };
        unless_missing(purge()).map_err(|cause| match cause.kind() {
            ErrorKind::TimedOut => Error::CacheInUse { path: self.path.into() },
            _ => Error::io("empty", self.path)(cause),
        })
    }
}

fn give(path: &Path, user: u32) -> io::Result<()> {
    let file = path.symlink_metadata()?;
    if file.is_file() && file.nlink() > 1 {
        // The runtime holds it too, and the proxy must not be able to change that.
        return Ok(());
    } else if file.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| unless_missing(give(&entry?.path(), user)))?;
    }
    lchown(path, Some(user), Some(user))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const NAMES: &[&str] = &["run", "v1"];

    fn directory_with(files: &[&str]) -> TempDir {
        let dir = TempDir::new().unwrap();
        for path in files.iter().map(|file| dir.path().join(file)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        dir
    }

    #[test]
    fn purging_spares_a_running_proxy_and_other_peoples_files() {
        let dir = directory_with(&["run/serve.lock", "v1/blob", "theirs"]);
        let cache = CacheDirectory::new(dir.path(), NAMES);
        let proxy = File::open(dir.path().join("run/serve.lock")).unwrap();
        proxy.lock_shared().unwrap();

        assert!(matches!(cache.purge(Duration::ZERO), Err(Error::CacheInUse { .. })));
        assert!(dir.path().join("v1/blob").exists());

        proxy.unlock().unwrap();
        cache.purge(Duration::ZERO).unwrap();
        let left: Vec<_> = fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(left, ["theirs"]);
    }

    #[test]
    fn a_directory_that_no_proxy_used_is_not_purged() {
        let dir = directory_with(&["v1/theirs"]);
        CacheDirectory::new(dir.path(), NAMES).purge(Duration::ZERO).unwrap();
        assert!(dir.path().join("v1/theirs").exists());
    }

    #[test]
    fn a_directory_that_holds_other_data_is_not_handed_over() {
        let dir = directory_with(&["kubelet/pki"]);
        let error = CacheDirectory::new(dir.path(), NAMES).hand_over(65532).unwrap_err();
        assert!(error.to_string().contains("\"kubelet\""), "{error}");
    }
}
