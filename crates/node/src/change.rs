use std::{
    fmt,
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{Error, Host, lock::lock_within};

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// One file to create, replace or delete.
#[derive(Clone, PartialEq, Eq)]
pub struct Change {
    path: PathBuf,
    before: Option<String>,
    after: Option<String>,
    /// The file's directory comes and goes with it.
    with_directory: bool,
    /// The file whose owner and mode the new one takes.
    like: PathBuf,
}

impl Change {
    /// The change from `before` to `after`, where `None` is no file, unless they are the same.
    pub(crate) fn between(path: PathBuf, before: Option<String>, after: Option<String>) -> Option<Self> {
        (before != after).then(|| Self { like: path.clone(), path, before, after, with_directory: false })
    }

    pub(crate) fn with_directory(self, with_directory: bool) -> Self {
        Self { with_directory, ..self }
    }

    pub(crate) fn with_access_of(self, like: PathBuf) -> Self {
        Self { like, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The change as a unified diff.
    pub fn diff(&self) -> String {
        let name = |side: &Option<String>| match side {
            Some(_) => self.path.display().to_string(),
            None => "/dev/null".into(),
        };
        let [before, after] = [&self.before, &self.after].map(|side| side.as_deref().unwrap_or_default());
        format!("--- {}\n+++ {}\n{}", name(&self.before), name(&self.after), crate::diff::hunk(before, after))
    }

    pub(crate) fn apply(&self, host: &Host) -> Result<(), Error> {
        let current = || host.read(&self.path).map_err(Error::io("read", &self.path));
        let outcome = if current()? == self.before {
            self.write(host).map_err(Error::io("write", &self.path))
        } else {
            Err(Error::Raced { path: self.path.clone() })
        };
        // Two agents overlap during an upgrade, and the other one may have made this very change.
        outcome.or_else(|error| if current()? == self.after { Ok(()) } else { Err(error) })
    }

    /// containerd takes an empty directory as "no mirrors, no certificates", so a directory moves as one with its file.
    fn write(&self, host: &Host) -> io::Result<()> {
        let path = host.locate(&self.path);
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let like = fs::metadata(host.locate(&self.like)).ok();
        match &self.after {
            Some(text) if self.with_directory && !directory.exists() => {
                let scratch = Scratch::beside(directory)?;
                fs::create_dir(&scratch.0)?;
                fs::set_permissions(&scratch.0, Permissions::from_mode(0o755))?;
                create(&scratch.0.join(name), text.as_bytes(), like.as_ref())?;
                fs::rename(&scratch.0, directory)
            }
            Some(text) => replace(&path, text.as_bytes(), like.as_ref()),
            None if self.with_directory => fs::rename(directory, &Scratch::beside(directory)?.0),
            None => fs::remove_file(&path),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match (&self.before, &self.after) {
            (None, _) => "created",
            (_, None) => "removed",
            _ => "updated",
        };
        write!(f, "{verb} {}", self.path.display())
    }
}

/// Leaves out the text, since `hosts.toml` can hold tokens.
impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Puts `bytes` at `path` in one step, with the owner and mode of `like` or else readable by all.
pub(crate) fn replace(path: &Path, bytes: &[u8], like: Option<&Metadata>) -> io::Result<()> {
    let scratch = Scratch::beside(path)?;
    create(&scratch.0, bytes, like)?;
    fs::rename(&scratch.0, path)
}

fn create(path: &Path, bytes: &[u8], like: Option<&Metadata>) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(bytes)?;
    file.set_permissions(like.map_or(Permissions::from_mode(0o644), Metadata::permissions))?;
    if let Some(like) = like {
        fchown(&file, Some(like.uid()), Some(like.gid()))?;
    }
    file.sync_all()
}

/// A name that no runtime reads, held against other processes, and deleted on drop with whatever is there.
struct Scratch(PathBuf, #[expect(dead_code, reason = "holds the lock")] File);

impl Scratch {
    fn beside(path: &Path) -> io::Result<Self> {
        let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(directory)?;
        let lock = lock_within(File::open(directory)?, LOCK_TIMEOUT)?;
        let scratch = Self(directory.join(".nearpull.tmp"), lock);
        scratch.clear();
        Ok(scratch)
    }

    fn clear(&self) {
        _ = fs::remove_file(&self.0).or_else(|_| fs::remove_dir_all(&self.0));
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.clear();
    }
}
