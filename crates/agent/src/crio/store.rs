//! The overlay store of containers/storage, changed under its own lock and by its own protocol. Its methods block.
//!
//! A layer is first listed as incomplete, then made, and then listed as whole. So after a failure or a kill at any moment,
//! the next program that opens the store deletes what there is of it.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use nearpull_admin::{DeclineReason, Declined};
use nearpull_layer::{Finished, RootAttributes};
use nearpull_oci::Digest;
use parking_lot::{Mutex, MutexGuard};
use rustix::{fs::FlockOperation, io::Errno};
use serde_json::Value;

use super::records::{Record, Records};
use crate::unpack::{TURN_OFF, Unsupported, unsupported};

/// Older versions hold the lock while they unpack a layer.
const LOCK_DEADLINE: Duration = Duration::from_secs(600);
/// Layers that no image has claimed for this long are removed. Until then CRI-O may be downloading one above them.
const UNCLAIMED_FOR: Duration = Duration::from_secs(12 * 3600);
const ROOT: RootAttributes = RootAttributes { uid: 0, gid: 0, mode: 0o555 };

/// The lock on a file belongs to the whole process, and closing any descriptor of the file gives it up.
static ONE_THREAD: Mutex<()> = Mutex::new(());

#[derive(Clone)]
pub struct Store {
    root: PathBuf,
    pub disk_size: u64,
}

/// The store's write lock, and its records as they then are.
struct Locked<'a> {
    store: &'a Store,
    records: Records,
    file: File,
    _one_thread: MutexGuard<'static, ()>,
}

impl Store {
    pub async fn open(host_root: &Path, on_node: &Path) -> Result<Self, Unsupported> {
        let root = host_root.join(on_node.strip_prefix("/").unwrap_or(on_node));
        let look = |store: Self| {
            let disk = rustix::fs::statvfs(store.layers_dir().join("l"))?;
            let uses_fuse = fs::read(store.layers_dir().join(".has-mount-program"))
                .is_ok_and(|flag| flag.starts_with(b"true"));
            Ok((Self { disk_size: disk.f_blocks.saturating_mul(disk.f_frsize), ..store }, uses_fuse))
        };
        let (store, uses_fuse) =
            Self { root: root.clone(), disk_size: 0 }.run(look).await.map_err(|error| {
                let problem = format!("cannot reach CRI-O's store at {}: {error}", root.display());
                unsupported(
                    problem,
                    format_args!("with the chart, set unpack.snapshotDir={}", on_node.display()),
                )
            })?;
        if uses_fuse {
            Err(unsupported("CRI-O's store is one for fuse-overlayfs", TURN_OFF))
        } else {
            Ok(store)
        }
    }

    /// Runs its methods off the async runtime's threads.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Declined> {
        let store = self.clone();
        tokio::task::spawn_blocking(|| work(store)).await.map_err(io::Error::from).flatten().map_err(
            |error| match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => DeclineReason::Disk.because(error),
                _ => DeclineReason::Runtime.because(error),
            },
        )
    }

    pub async fn check_records(&self) -> Result<(), Unsupported> {
        let checked = self.run(|store| store.records().map(drop)).await;
        checked.map_err(|cause| {
            unsupported(format_args!("CRI-O's store is not one that nearpull knows: {cause}"), TURN_OFF)
        })
    }

    pub fn layers_dir(&self) -> PathBuf {
        self.root.join("overlay")
    }

    fn beside_records(&self, name: &str) -> PathBuf {
        self.root.join("overlay-layers").join(name)
    }

    /// It has an empty file for each layer that nearpull has added and that no image is known to use yet.
    fn unclaimed_dir(&self) -> PathBuf {
        self.root.join("nearpull-unclaimed")
    }

    /// The file is replaced in one step, so this takes no lock.
    pub fn records(&self) -> io::Result<Records> {
        Records::parse(&read_if_there(&self.beside_records("layers.json"))?).map_err(io::Error::other)
    }

    fn images(&self) -> io::Result<Vec<Value>> {
        let bytes = read_if_there(&self.root.join("overlay-images/images.json"))?;
        Ok(if bytes.is_empty() { None } else { serde_json::from_slice(&bytes)? }.unwrap_or_default())
    }

    pub fn has_manifest(&self, digest: &Digest) -> io::Result<bool> {
        let key = format!("manifest-{digest}");
        Ok(self.images()?.iter().any(|image| image["big-data-digests"].get(&key).is_some()))
    }

    /// Gives a layer that is unclaimed its full time again, since a pull relies on it.
    pub fn rely_on(&self, id: &str) {
        let _ =
            File::open(self.unclaimed_dir().join(id)).and_then(|mark| mark.set_modified(SystemTime::now()));
    }

    /// Returns the layer's directory, or nothing if the store has got the layer meanwhile. `is_intact` is asked once the
    /// layer's files have been moved.
    pub fn add(
        &self,
        record: Record,
        layer: &Finished,
        is_intact: impl FnOnce() -> bool,
    ) -> io::Result<Option<PathBuf>> {
        let mut locked = self.lock()?;
        match locked.records.get(record.id()) {
            Some(known) if known.is_usable() => return Ok(None),
            Some(_) => return Err(io::Error::other("CRI-O has yet to remove an earlier try at the layer")),
            None if record.parent().is_some_and(|parent| !locked.records.has(parent)) => {
                return Err(io::Error::other("CRI-O has removed the layer below"));
            }
            None => {}
        }
        DirBuilder::new().recursive(true).mode(0o700).create(self.unclaimed_dir())?;
        File::create(self.unclaimed_dir().join(record.id()))?;

        let mut incomplete = record.clone();
        incomplete.mark_incomplete();
        locked.records.0.push(incomplete);
        locked.save()?;
        let home = self.make_directory(&record, layer)?;
        replace(
            &self.beside_records(&format!("{}.tar-split.gz", record.id())),
            File::open(layer.tar_split())?,
        )?;
        if !is_intact() {
            return Err(io::Error::other("something removed the staging directory"));
        }
        locked.records.0.pop();
        locked.records.0.push(record);
        locked.save().map(|()| Some(home))
    }

    fn make_directory(&self, record: &Record, layer: &Finished) -> io::Result<PathBuf> {
        let (home, below) =
            (self.layers_dir().join(record.id()), record.parent().map(|id| self.layers_dir().join(id)));
        let inherited = match &below {
            Some(below) => fs::metadata(below.join("diff")).map(|it| RootAttributes {
                uid: it.uid(),
                gid: it.gid(),
                mode: it.mode() & 0o755,
            })?,
            None => ROOT,
        };
        DirBuilder::new().mode(0o700).create(&home)?;
        let short_name: String =
            (0..26).map(|_| char::from(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"[fastrand::usize(..32)])).collect();
        write_readable(&home.join("link"), &short_name)?;
        symlink(
            Path::new("..").join(record.id()).join("diff"),
            self.layers_dir().join("l").join(short_name),
        )?;
        for name in ["work", "merged"].into_iter().chain(below.is_none().then_some("empty")) {
            DirBuilder::new().mode(0o700).create(home.join(name))?;
            chown(home.join(name), Some(inherited.uid), Some(inherited.gid))?;
        }
        if let Some(below) = below {
            let (nearest, others) =
                (fs::read_to_string(below.join("link"))?, read_if_there(&below.join("lower"))?);
            let separator = if others.is_empty() { "" } else { ":" };
            write_readable(
                &home.join("lower"),
                &format!("l/{nearest}{separator}{}", String::from_utf8_lossy(&others)),
            )?;
        }
        let (diff, root) = (home.join("diff"), layer.report().facts.root.unwrap_or(inherited));
        fs::rename(layer.path(), &diff)?;
        chown(&diff, Some(root.uid), Some(root.gid))?;
        fs::set_permissions(diff, Permissions::from_mode(root.mode)).map(|()| home)
    }

    /// Forgets the layers that an image has claimed, and has the library delete those of pulls that never finished.
    pub fn abandon_unclaimed(&self) -> io::Result<()> {
        let is_old = |mark: &fs::DirEntry| {
            mark.metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|it| it + UNCLAIMED_FOR < SystemTime::now())
        };
        let Ok(marks) = fs::read_dir(self.unclaimed_dir()) else { return Ok(()) };
        let mut locked = self.lock()?;
        let marks = Vec::from_iter(
            marks.flatten().map(|mark| (mark.file_name().display().to_string(), is_old(&mark))),
        );
        let images = self.images()?;
        let tops = images.iter().flat_map(|image| {
            image["mapped-layers"].as_array().into_iter().flatten().chain([&image["layer"]])
        });
        let claimed = with_those_below(&locked.records, tops.filter_map(Value::as_str));
        let is_expired =
            |id: &str| !claimed.contains(id) && marks.iter().any(|(marked, is_old)| marked == id && *is_old);
        let needed = with_those_below(
            &locked.records,
            locked.records.0.iter().map(Record::id).filter(|id| !is_expired(id)),
        );

        let abandoned =
            locked.records.0.iter_mut().filter(|record| !needed.contains(record.id()) && record.is_usable());
        if abandoned.map(Record::mark_incomplete).count() > 0 {
            locked.save()?;
        }
        for (id, _) in marks.iter().filter(|(id, _)| claimed.contains(id) || !locked.records.has(id)) {
            fs::remove_file(self.unclaimed_dir().join(id))?;
        }
        let _only_if_empty = fs::remove_dir(self.unclaimed_dir());
        Ok(())
    }

    fn lock(&self) -> io::Result<Locked<'_>> {
        let (deadline, busy) =
            (Instant::now() + LOCK_DEADLINE, || io::Error::other("CRI-O's store stays locked"));
        let _one_thread = ONE_THREAD.try_lock_until(deadline).ok_or_else(busy)?;
        // Some versions make these only with a node's first layer.
        DirBuilder::new().recursive(true).mode(0o700).create(self.beside_records(""))?;
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create(true)
            .mode(0o644)
            .open(self.beside_records("layers.lock"))?;
        loop {
            match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => return Ok(Locked { store: self, records: self.records()?, file, _one_thread }),
                Err(Errno::AGAIN | Errno::ACCESS) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(2))
                }
                Err(Errno::AGAIN | Errno::ACCESS) => return Err(busy()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Locked<'_> {
    /// The others read the records again when the lock file's content has changed, so that comes first.
    fn save(&self) -> io::Result<()> {
        self.file.write_all_at(&[(); 64].map(|()| fastrand::u8(..)), 0)?;
        replace(&self.store.beside_records("layers.json"), &self.records.encode()?[..])
    }
}

fn with_those_below<'a>(records: &'a Records, tops: impl Iterator<Item = &'a str>) -> HashSet<String> {
    let mut all = HashSet::new();
    for top in tops {
        let mut next = Some(top);
        while let Some(id) = next.filter(|id| all.insert(id.to_string())) {
            next = records.get(id).and_then(Record::parent);
        }
    }
    all
}

fn read_if_there(path: &Path) -> io::Result<Vec<u8>> {
    fs::read(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) })
}

fn write_readable(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))
}

/// Only the holder of the lock may call this, since all use one temporary name.
fn replace(path: &Path, mut content: impl io::Read) -> io::Result<()> {
    let temporary = path.with_file_name(".tmp-nearpull");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    let written = io::copy(&mut content, &mut file)
        .and_then(|_| file.sync_data())
        .and_then(|()| fs::rename(&temporary, path));
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}
