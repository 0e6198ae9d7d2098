//! The Unix sockets in the cache directory's `run/`. The newest process owns each name; an older one takes it
//! back if that one dies.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::net::{UnixListener, UnixStream};
use tracing::warn;

const IN_USE: &str = "serve.lock";
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Held shared by every `serve` until it exits, so that a purge can wait for them all. Blocks.
pub fn lock_in_use(cache_dir: &Path) -> io::Result<File> {
    let file = File::options()
        .create(true)
        .append(true)
        .open(nearpull_store::prepare_run_dir(cache_dir)?.join(IN_USE))?;
    file.lock_shared()?;
    Ok(file)
}

/// Whether another `serve` is using the directory. Blocks.
pub fn is_in_use(cache_dir: &Path) -> bool {
    File::open(cache_dir.join("run").join(IN_USE)).is_ok_and(|file| file.try_lock().is_err())
}

/// Binds under another name and renames, so that the name always leads to a listener. Blocks.
fn take(cache_dir: &Path, name: &str, instance: &str) -> io::Result<(std::os::unix::net::UnixListener, u64)> {
    let run = nearpull_store::prepare_run_dir(cache_dir)?;
    // No longer than the name itself, as a socket's path is short enough already.
    let temporary = run.join(format!("{name:.1}{:.8}", instance));
    let listener = std::os::unix::net::UnixListener::bind(&temporary)?;
    listener.set_nonblocking(true)?;
    fs::set_permissions(&temporary, Permissions::from_mode(0o600))?;
    let inode = fs::metadata(&temporary)?.ino();
    fs::rename(temporary, run.join(name))?;
    Ok((listener, inode))
}

/// A name in `run/` that this process serves whenever no newer one does.
pub struct Claim {
    cache_dir: PathBuf,
    name: &'static str,
    instance: String,
    held: Option<(UnixListener, u64)>,
    has_warned: bool,
}

impl Claim {
    pub async fn new(cache_dir: &Path, instance: &str, name: &'static str) -> Self {
        let (cache_dir, instance) = (cache_dir.to_owned(), instance.to_owned());
        let mut claim = Self { cache_dir, name, instance, held: None, has_warned: false };
        claim.take().await;
        claim
    }

    async fn take(&mut self) {
        let (cache_dir, name, instance) = (self.cache_dir.clone(), self.name, self.instance.clone());
        let taken = tokio::task::spawn_blocking(move || take(&cache_dir, name, &instance)).await;
        match taken
            .unwrap_or_else(|error| Err(error.into()))
            .and_then(|(socket, inode)| Ok((UnixListener::from_std(socket)?, inode)))
        {
            Ok(held) => self.held = Some(held),
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                warn!(dir = %self.cache_dir.display(), %error, "cannot serve run/{name}; pulls are not affected");
            }
            Err(_) => {}
        }
    }

    async fn is_vacant(&self) -> bool {
        let path = self.cache_dir.join("run").join(self.name);
        match tokio::fs::metadata(&path).await {
            Ok(file) if self.held.as_ref().is_some_and(|held| held.1 == file.ino()) => false,
            Ok(_) => UnixStream::connect(&path)
                .await
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused),
            Err(_) => true,
        }
    }

    pub async fn accept(&mut self) -> UnixStream {
        loop {
            let accepted = async {
                match &self.held {
                    Some((listener, _)) => listener.accept().await,
                    None => std::future::pending().await,
                }
            };
            match tokio::time::timeout(LOOK_EVERY, accepted).await {
                Ok(Ok((stream, _))) => return stream,
                Ok(Err(_)) => tokio::time::sleep(LOOK_EVERY).await,
                Err(_) if self.is_vacant().await => self.take().await,
                Err(_) => {}
            }
        }
    }
}
