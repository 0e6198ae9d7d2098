//! A copy of the operator's hosts settings for `serve`, which may neither read root's files nor see the node's.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use toml_edit::{Array, value};

use super::{Config, DEFAULT, Tree, directory::HOSTS_FILE};
use crate::{Error, Host, Runtime, Settings, change::replace, host::quoted};

/// Brings `export_dir`, if there is one, up to date. Each directory in it holds the certificates that it names.
pub fn export(settings: &Settings) -> Result<(), Error> {
    let has_hosts_dir = match settings.runtime {
        Runtime::Auto | Runtime::Containerd => true,
        Runtime::External => settings.hosts_dir.is_some(),
        Runtime::Crio => false,
    };
    let Some(target) = settings.export_dir.as_ref().filter(|_| has_hosts_dir) else { return Ok(()) };
    let host = Host::new(settings);
    let config = Config::read(&host, settings);
    let tree = Tree::new(&host, settings, &config);
    let mut files = BTreeMap::new();
    for name in tree.names()? {
        let mut count = 0;
        let copy_certificate = |path: &Path| {
            let Ok(bytes) = fs::read(host.locate(path)) else { return path.into() };
            count += 1;
            let copy = PathBuf::from(format!("{count}.pem"));
            files.insert(target.join(&name).join(&copy), bytes);
            copy
        };
        let text = match tree.operators(&name) {
            Ok(Some(directory)) if name == DEFAULT || !directory.path.ends_with(DEFAULT) => {
                directory.relocated(copy_certificate).map(|mut file| {
                    // The proxy cannot tell that the copy is from k3s, so it is told in containerd's usual way that
                    // the registry is not to be used.
                    let has_mirror = directory.mirrors().iter().any(|url| !settings.is_mirror(url));
                    if config.is_k3s && has_mirror && !directory.has_server_key() {
                        file["capabilities"] = value(Array::from_iter(["push"]));
                    }
                    file.to_string()
                })
            }
            Ok(None) if name == DEFAULT && config.sends_headers() => Ok(String::new()),
            Ok(_) => continue,
            Err(finding) => Err(finding),
        };
        // The proxy steps aside for a directory with this key. With no directory it would go to the registry.
        let text = text
            .unwrap_or_else(|finding| format!("nearpull_unreadable = {}\n", quoted(&finding.to_string())));
        let headers = if config.sends_headers() { "nearpull_runtime_headers = true\n" } else { "" };
        files.insert(target.join(&name).join(HOSTS_FILE), [headers, &text].concat().into_bytes());
    }
    synchronize(target, &files).map_err(Error::io("write", target))
}

/// In the map's order, a directory's certificates are written before the `hosts.toml` that names them.
fn synchronize(target: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) -> io::Result<()> {
    for (path, bytes) in files {
        if fs::read(path).ok().as_ref() != Some(bytes) {
            replace(path, bytes, None)?;
        }
    }
    fs::create_dir_all(target)?;
    for directory in fs::read_dir(target)? {
        let directory = directory?.path();
        let Ok(entries) = fs::read_dir(&directory) else { continue };
        for entry in entries {
            let path = entry?.path();
            if is_copy(&path) && !files.contains_key(&path) {
                fs::remove_file(path)?;
            }
        }
        // Succeeds only if that emptied it.
        _ = fs::remove_dir(directory);
    }
    Ok(())
}

fn is_copy(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name == HOSTS_FILE || name.strip_suffix(".pem").is_some_and(|number| number.parse::<u32>().is_ok())
}
