//! Images of real files, from the packages that `benches/packages.sh` unpacks.
//!
//! Compressing them takes minutes, so each layer is kept in `LAB_PREFIX/images/layers`, under a name that changes
//! with its list of files.

use std::{
    fmt::{self, Display},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use nearpull_testkit::{Blob, Compression, Image, Layer, TarEntry};

const GROUPS: [&str; 4] = ["documentation", "compiler", "python", "database"];

/// Each starts with a static shell, so that a pod can run it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RealImage {
    /// Documentation, a compiler, a Python installation and a database.
    FourLayers,
    /// The same files in one layer, above one with only the shell.
    HugeLayer,
    /// The Python installation and the database, cut into layers with equal amounts of content.
    ThirtyLayers,
    /// The four layers again.
    Zstd,
    /// Only the shell.
    Tiny,
}

impl Display for RealImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FourLayers => "four layers",
            Self::HugeLayer => "one huge layer",
            Self::ThirtyLayers => "thirty layers",
            Self::Zstd => "four zstd layers",
            Self::Tiny => "tiny",
        })
    }
}

impl RealImage {
    pub const ALL: [Self; 5] =
        [Self::FourLayers, Self::HugeLayer, Self::ThirtyLayers, Self::Zstd, Self::Tiny];

    /// Its layers are held in memory.
    pub fn image(self) -> Image {
        let layers: Vec<_> = self.layers().iter().map(StoredLayer::load).collect();
        Image::of_layers(&layers, &["/bin/sleep", "infinity"])
    }

    pub fn layers(self) -> Vec<StoredLayer> {
        let layers = match self {
            Self::FourLayers | Self::Zstd => GROUPS.map(files_of).into(),
            Self::HugeLayer => vec![Vec::new(), GROUPS.into_iter().flat_map(files_of).collect()],
            Self::ThirtyLayers => cut(["python", "database"].into_iter().flat_map(files_of).collect(), 30),
            Self::Tiny => vec![Vec::new()],
        };
        let compression = if self == Self::Zstd { Compression::Zstd } else { Compression::Gzip };
        layers.iter().enumerate().map(|(index, files)| store(files, index == 0, compression)).collect()
    }
}

/// One gzip layer with so many copies of the Python installation.
pub fn copies(count: usize) -> StoredLayer {
    let files = files_of("python");
    let copy = |index: usize| {
        files
            .iter()
            .map(move |file| File { name: Path::new(&index.to_string()).join(&file.name), ..file.clone() })
    };
    store(&(0..count).flat_map(copy).collect::<Vec<_>>(), false, Compression::Gzip)
}

/// One layer with a group that `benches/packages.sh --huge` unpacks, and the size of its files.
pub fn huge(group: &str, compression: Compression) -> (Image, u64) {
    let files = files_of(group);
    let layer = store(&files, false, compression);
    // The lab's benchmark finds it under this name.
    let name = directory("layers").join(format!("{group}-{compression:?}"));
    let _ = fs::remove_file(&name);
    std::os::unix::fs::symlink(&layer.path, name).unwrap();
    (Image::of_layers(&[layer.load()], &[]), files.iter().map(|file| file.size).sum())
}

pub struct StoredLayer {
    pub path: PathBuf,
    pub compression: Compression,
    pub diff_id: String,
}

impl StoredLayer {
    fn load(&self) -> Layer {
        let blob = Blob::of(fs::read(&self.path).unwrap());
        Layer { blob, compression: self.compression, diff_id: self.diff_id.clone() }
    }
}

/// Where `benches/packages.sh` unpacked a group of packages.
pub fn packages(group: &str) -> PathBuf {
    let path = directory("files").join(group);
    assert!(path.exists(), "{} is missing: run benches/packages.sh", path.display());
    path
}

fn directory(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("LAB_PREFIX").unwrap_or("/opt/lab".into())).join("images").join(name)
}

/// A file, a directory or a symlink.
#[derive(Clone)]
struct File {
    source: PathBuf,
    name: PathBuf,
    size: u64,
}

/// In the order in which image builders write them: by name, each directory before its content.
fn files_of(group: &str) -> Vec<File> {
    fn walk(root: &Path, directory: &Path, files: &mut Vec<File>) {
        let mut paths: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        for source in paths {
            let (metadata, name) = (source.symlink_metadata().unwrap(), source.strip_prefix(root).unwrap());
            files.push(File { source: source.clone(), name: name.into(), size: metadata.len() });
            if metadata.is_dir() {
                walk(root, &source, files);
            }
        }
    }
    let (root, mut files) = (packages(group), Vec::new());
    walk(&root, &root, &mut files);
    files
}

/// A layer that starts in the middle of a directory does not list that directory, as some builders' layers do not.
fn cut(files: Vec<File>, count: usize) -> Vec<Vec<File>> {
    let mut left: u64 = files.iter().map(|file| file.size).sum();
    let mut files = files.into_iter();
    let mut next_layer = |layers_left: usize| {
        let (mut layer, left_after) = (Vec::new(), left - left / layers_left as u64);
        while let Some(file) = (left > left_after).then(|| files.next()).flatten() {
            left -= file.size;
            layer.push(file);
        }
        layer
    };
    (1..=count).rev().map(&mut next_layer).collect()
}

fn store(files: &[File], with_shell: bool, compression: Compression) -> StoredLayer {
    let listing: String = files.iter().map(|file| format!("{:?} {}\n", file.name, file.size)).collect();
    let recipe = Blob::of(format!("{compression:?} {with_shell}\n{listing}"));
    let path = directory("layers").join(&recipe.digest()["sha256:".len()..][..16]);
    // It is written last, so it marks a layer that is complete.
    let diff_id = path.with_extension("diff-id");
    if !diff_id.exists() {
        let layer = Layer::new(archive(files, with_shell), compression);
        fs::create_dir_all(directory("layers")).unwrap();
        fs::write(&path, layer.blob.bytes()).unwrap();
        fs::write(&diff_id, layer.diff_id).unwrap();
    }
    StoredLayer { path, compression, diff_id: fs::read_to_string(diff_id).unwrap() }
}

fn archive(files: &[File], with_shell: bool) -> Vec<u8> {
    let mut entries = Vec::new();
    if with_shell {
        let busybox = fs::read(packages("shell").join("bin/busybox")).unwrap();
        entries.extend([TarEntry::directory("bin"), TarEntry::file("bin/busybox", busybox).mode(0o755)]);
        let programs = ["cat", "find", "ls", "sh", "sleep", "true"];
        entries.extend(programs.map(|program| TarEntry::symlink(format!("bin/{program}"), "busybox")));
    }
    entries.extend(files.iter().map(entry));
    nearpull_testkit::tar(&entries)
}

fn entry(file: &File) -> TarEntry {
    let (metadata, name) = (file.source.symlink_metadata().unwrap(), file.name.as_os_str().as_bytes());
    let entry = match metadata.file_type() {
        kind if kind.is_dir() => TarEntry::directory(name),
        kind if kind.is_symlink() => {
            TarEntry::symlink(name, fs::read_link(&file.source).unwrap().as_os_str().as_bytes())
        }
        _ => TarEntry::file(name, fs::read(&file.source).unwrap()),
    };
    entry.mode((std::os::unix::fs::MetadataExt::mode(&metadata) & 0o7777).into())
}
