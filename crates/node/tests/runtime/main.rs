//! Installing and uninstalling on nodes that are directories.
#![cfg(test)]

mod containerd;
mod crio;
mod export;
mod fallback;
mod findings;
mod platforms;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use nearpull_node::{Report, Settings};
use nearpull_oci::Registry;
use tempfile::TempDir;
use toml_edit::DocumentMut;

const MIRROR: &str = "https://127.0.0.1:7439";
const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";

struct Node {
    root: TempDir,
    settings: Settings,
}

impl Node {
    fn with(files: &[(&str, &str)]) -> Self {
        let root = TempDir::new().unwrap();
        let node = Self {
            settings: Settings {
                host_root: root.path().into(),
                certificate: Some(CERTIFICATE.into()),
                ..Settings::default()
            },
            root,
        };
        files.iter().for_each(|(path, text)| node.write(path, text));
        node
    }

    /// A containerd node that reads `/certs.d`.
    fn containerd(files: &[(&str, &str)]) -> Self {
        let node = Self::with(files);
        node.write(CONTAINERD_CONFIG, &config_with_path("/certs.d"));
        fs::create_dir_all(node.path("/certs.d")).unwrap();
        node
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path.trim_start_matches('/'))
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn toml(&self, path: &str) -> DocumentMut {
        self.read(path).trim_start_matches('\u{feff}').parse().unwrap()
    }

    /// The hosts of a directory's `hosts.toml`, in the order that containerd tries them.
    fn hosts(&self, directory: &str) -> Vec<String> {
        let file = self.toml(&format!("{directory}/hosts.toml"));
        file["host"].as_table().unwrap().iter().map(|(url, _)| url.into()).collect()
    }

    /// Every file and directory, with its mode and contents.
    fn snapshot(&self) -> BTreeMap<PathBuf, (u32, Option<String>)> {
        fn walk(directory: &Path, found: &mut BTreeMap<PathBuf, (u32, Option<String>)>) {
            for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
                let (path, metadata) = (entry.path(), entry.metadata().unwrap());
                found.insert(path.clone(), (metadata.permissions().mode(), fs::read_to_string(&path).ok()));
                if metadata.is_dir() {
                    walk(&path, found);
                }
            }
        }
        let mut found = BTreeMap::new();
        walk(self.root.path(), &mut found);
        found
    }

    /// Installs, and checks that a second time changes nothing.
    fn install(&self) -> Report {
        let report = nearpull_node::ensure(&self.settings).unwrap();
        assert_eq!(nearpull_node::ensure(&self.settings).unwrap().changes, []);
        report
    }

    fn inspect(&self) -> Report {
        nearpull_node::inspect(&self.settings).unwrap()
    }

    fn uninstall(&self) -> Report {
        let report = nearpull_node::remove(&self.settings).unwrap();
        assert_eq!(nearpull_node::remove(&self.settings).unwrap().changes, []);
        report
    }
}

fn config_with_path(config_path: &str) -> String {
    format!("version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".registry]\nconfig_path = {config_path:?}\n")
}

fn registries(names: &[&str]) -> Vec<Registry> {
    names.iter().map(|name| name.parse().unwrap()).collect()
}

/// The strings of a TOML value, however nested.
fn strings(item: &toml_edit::Item) -> Vec<String> {
    fn flatten(value: &toml_edit::Value) -> Vec<String> {
        match value.as_array() {
            Some(items) => items.iter().flat_map(flatten).collect(),
            None => vec![value.as_str().unwrap().into()],
        }
    }
    flatten(item.as_value().unwrap())
}
