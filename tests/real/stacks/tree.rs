//! Compares two directories attribute by attribute.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use nearpull_testkit::Blob;

type Description = BTreeMap<(PathBuf, String), String>;

pub fn differences(ours: &Path, theirs: &Path) -> Vec<String> {
    let (ours, theirs) = (describe(ours), describe(theirs));
    let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let different = keys.into_iter().filter(|key| ours.get(key) != theirs.get(key));
    different
        .map(|key| format!("{key:?}: ours {:?}, the runtime's {:?}", ours.get(key), theirs.get(key)))
        .collect()
}

fn describe(root: &Path) -> Description {
    let (mut description, mut first_names, mut pending) =
        (Description::new(), HashMap::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let (name, stat) = (path.strip_prefix(root).unwrap(), path.symlink_metadata().unwrap());
        let mut note =
            |attribute: &str, value: String| description.insert((name.into(), attribute.into()), value);
        note("type and mode", format!("{:o}", stat.mode()));
        note("owner", format!("{}:{}", stat.uid(), stat.gid()));
        note("device", format!("{:x}", stat.rdev()));
        note("links", stat.nlink().to_string());
        note("same file as", format!("{:?}", first_names.entry(stat.ino()).or_insert(name.to_owned())));
        note("modified", time(stat.mtime(), stat.mtime_nsec()));
        // containerd reads every directory to measure a snapshot when it commits it, whoever made the directory.
        if !stat.is_dir() {
            note("accessed", time(stat.atime(), stat.atime_nsec()));
        }
        for (key, value) in xattrs(&path) {
            note(&key, value);
        }
        if stat.is_dir() {
            pending.extend(children(&path));
        } else if stat.is_symlink() {
            note("target", format!("{:?}", fs::read_link(&path).unwrap()));
        } else if stat.is_file() {
            note("content", format!("{:?}", Blob::of(fs::read(&path).unwrap())));
            note("has holes", (stat.blocks() * 512 < stat.len()).to_string());
        }
    }
    description
}

/// What an archive does not date gets the time of its extraction, which no two runs share.
fn time(seconds: i64, nanos: i64) -> String {
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    if (now - 600..=now + 1).contains(&seconds) { "now".into() } else { format!("{seconds}.{nanos:09}") }
}

fn xattrs(path: &Path) -> Vec<(String, String)> {
    let mut names = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let with_value = |name: &[u8]| {
        let mut value = [0; 4096];
        let length = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.escape_ascii().to_string(), value[..length].escape_ascii().to_string())
    };
    names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(with_value).collect()
}

pub fn children(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}
