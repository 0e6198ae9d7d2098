//! What containerd's own `config.toml` says about mirrors. nearpull only reads it, since a change needs a restart.

mod load;

use std::path::{Path, PathBuf};

use load::{CRI, File, IMAGES, Merged, SHORT_CRI};
use serde_json::Value;

use super::distribution::{Distribution, STOCK, without_revision};
use crate::{Finding, Host, Settings, Version, finding::ConfigPathEdit};

const DEFAULT_CONFIG_PATH_FROM_2_2: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
const NEWEST_KNOWN: Version = Version(2, 4);
const LAZY_SNAPSHOTTERS: [&str; 5] = ["gcfs", "nydus", "overlaybd", "soci", "stargz"];

/// The settings that decide how containerd unpacks a layer. It tells neither over its API.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnpackSettings {
    /// Whether it syncs the file system after each layer.
    pub syncs: bool,
    pub discards_layers: bool,
    /// The snapshotters that the configuration names for images. If there are none, it uses its default.
    pub snapshotters: Vec<String>,
}

/// It is `None` if this process cannot see containerd's configuration, or cannot load it.
pub fn unpack_settings(settings: &Settings) -> Option<UnpackSettings> {
    let config = Config::read(&Host::new(settings), settings);
    let Merged { images, diff_service, .. } = &config.merged;
    let tables = [images].into_iter().chain(entries(&images["runtime_platforms"]).map(|(_, table)| table));
    let snapshotters =
        tables.filter_map(|table| table["snapshotter"].as_str()).filter(|name| !name.is_empty());
    (config.failure.is_none() && settings.host_root.exists()).then(|| UnpackSettings {
        syncs: images["image_pull_with_sync_fs"] == true || diff_service["sync_fs"] == true,
        discards_layers: images["discard_unpacked_layers"] == true,
        snapshotters: snapshotters.map(String::from).collect(),
    })
}

pub(super) struct Config {
    distribution: Distribution,
    main: PathBuf,
    /// As the settings give it, or as the file's format implies it.
    pub(super) version: Option<Version>,
    /// The version whose rules are applied. It is a guess if the real one is not known.
    rules: Version,
    /// Whether this is the fork of containerd that k3s and RKE2 use.
    pub(super) is_k3s: bool,
    files: Vec<File>,
    merged: Merged,
    /// Why nearpull, or containerd itself, cannot load the files.
    failure: Option<Finding>,
}

impl Config {
    pub(super) fn read(host: &Host, settings: &Settings) -> Self {
        let distribution = Distribution::find(host, settings);
        // As on k3s with another data-dir.
        let beside_hosts = settings.hosts_dir.as_ref().map(|dir| dir.with_file_name("config.toml"));
        let beside_hosts = beside_hosts.filter(|path| path.ends_with("agent/etc/containerd/config.toml"));
        let is_k3s = beside_hosts.is_some() || ["k3s", "RKE2"].contains(&distribution.name);
        let main = settings.containerd_config.clone().or(beside_hosts).unwrap_or(distribution.config.into());

        let (files, failure) = match load::read_files(host, &main, settings.containerd_version) {
            Ok(files) => (files, None),
            Err(finding) => (Vec::new(), Some(finding)),
        };
        let version = settings.containerd_version.or(match files.first().and_then(File::format) {
            Some(4..) => Some(Version(2, 3)),
            Some(3) => Some(Version(2, 1)),
            _ => None,
        });
        let has_2x_table = files.iter().any(|file| file.plugin(IMAGES).is_object());
        let rules = version.unwrap_or(if has_2x_table { Version(2, 1) } else { Version(1, 7) });
        let (merged, failure) = match load::merge(&files, rules) {
            Ok(merged) => (merged, failure),
            Err(finding) => (Merged::default(), Some(finding)),
        };
        Self { distribution, main, version, rules, is_k3s, files, merged, failure }
    }

    /// Names the runtime for a person.
    pub(super) fn describe(&self) -> String {
        let bundled = (self.distribution != STOCK).then(|| format!(" of {}", self.distribution.name));
        format!("containerd{} ({})", bundled.unwrap_or_default(), self.main.display())
    }

    /// Whether containerd adds headers to its requests for every registry. nearpull does not pass them on.
    pub(super) fn sends_headers(&self) -> bool {
        entries(&self.registry()["headers"]).any(|(name, _)| !name.eq_ignore_ascii_case("user-agent"))
    }

    /// The directory to write, and the ones that containerd looks in after it.
    pub(super) fn hosts_dirs(&self, host: &Host, settings: &Settings) -> (PathBuf, Vec<PathBuf>) {
        // Whatever its version now, containerd may be upgraded to one that has the default.
        let default =
            (self.distribution.hosts_dir == STOCK.hosts_dir).then_some(DEFAULT_CONFIG_PATH_FROM_2_2);
        let listed = directories(self.config_path().or(default).unwrap_or(self.distribution.hosts_dir));
        let first = settings.hosts_dir.as_ref().or(listed.first()).cloned().unwrap_or(STOCK.hosts_dir.into());
        let later = listed.into_iter().skip_while(|dir| *dir != first).skip(1);
        // A directory that containerd does not read yet need not be mounted.
        let later = later.filter(|dir| self.config_path().is_some() || host.sees(dir)).collect();
        (first, later)
    }

    pub(super) fn findings(&self, host: &Host, settings: &Settings, hosts_dir: &Path) -> Vec<Finding> {
        if let Some(failure) = &self.failure {
            return vec![failure.clone()];
        }
        let (config, registry) = (self.registry_file().to_owned(), self.registry());
        let snapshotter = self.merged.images["snapshotter"].as_str();
        let lazy = snapshotter.filter(|name| LAZY_SNAPSHOTTERS.contains(name)).map(|name| {
            Finding::LazySnapshotter {
                config: config.clone(),
                snapshotter: name.into(),
                mirror: settings.mirror,
            }
        });
        let with_login = entries(&registry["configs"]).filter(|(_, table)| is_filled(&table["auth"]));
        // A key of `auths` is a URL, which may hold a password.
        let hosts =
            with_login.chain(entries(&registry["auths"])).filter_map(|(name, _)| name.rsplit('@').next());
        let hosts: Vec<String> = hosts.map(String::from).collect();
        let logins = (!hosts.is_empty()).then(|| Finding::RuntimeLogins { config: config.clone(), hosts });
        let headers = self.sends_headers().then_some(Finding::RuntimeHeaders { config });
        [self.why_unread(host, hosts_dir), lazy, logins, headers].into_iter().flatten().collect()
    }

    /// Why containerd does not send its pulls to the mirrors in `hosts_dir`.
    fn why_unread(&self, host: &Host, hosts_dir: &Path) -> Option<Finding> {
        let (config, edit) = (self.registry_file().to_owned(), Box::new(self.edit(hosts_dir)));
        let has_tls = entries(&self.registry()["configs"]).any(|(_, table)| table["tls"].is_object());
        let config_path = self.config_path().map(String::from);
        if let Some(config) = self.merged.disabled_in.clone() {
            return Some(Finding::CriDisabled { config, edit });
        } else if is_filled(&self.registry()["mirrors"]) {
            return Some(Finding::LegacyMirrors { config, edit });
        } else if has_tls && self.rules < Version(2, 0) {
            return Some(Finding::LegacyTls { config, edit });
        }
        let Some(config_path) = config_path else {
            let ignored = self.files.iter().rev().find(|file| {
                let path = |name| file.plugin(name)["registry"]["config_path"].as_str();
                [SHORT_CRI, CRI, IMAGES].into_iter().filter_map(path).any(|path| !path.is_empty())
            });
            return Some(match ignored {
                Some(file) => Finding::IgnoredConfigPath { config: file.path.clone(), edit },
                None if self.files.is_empty() => Finding::NoConfig { edit },
                None => Finding::NoConfigPath { config, edit },
            });
        };
        if !leads_to(host, &config_path, hosts_dir) {
            return Some(Finding::OtherConfigPath { config, config_path, hosts_dir: hosts_dir.into() });
        }
        self.takes_list_as_one_name().then_some(Finding::ColonList { config_path, edit })
    }

    pub(super) fn takes_list_as_one_name(&self) -> bool {
        self.config_path().is_some_and(|path| path.contains(':')) && self.pulls_through_transfer_service()
    }

    pub(super) fn is_known_not_to_split(&self) -> bool {
        self.rules <= NEWEST_KNOWN
    }

    pub(super) fn unsplit_dir(&self) -> PathBuf {
        self.config_path().filter(|path| path.contains(':')).unwrap_or(DEFAULT_CONFIG_PATH_FROM_2_2).into()
    }

    pub(super) fn unread_settings(&self, hosts_dir: &Path) -> Finding {
        Finding::UnreadSettings {
            config_path: self.config_path().unwrap_or_default().into(),
            edit: Box::new(self.edit(hosts_dir)),
        }
    }

    /// The edit after which this containerd reads `hosts_dir`.
    fn edit(&self, hosts_dir: &Path) -> ConfigPathEdit {
        let has_registry = |name| self.files.iter().any(|file| file.plugin(name)["registry"].is_object());
        let uses_2x_table = self.rules >= Version(2, 0)
            && (self.merged.format >= Some(3)
                || (has_registry(IMAGES) && !has_registry(CRI) && !has_registry(SHORT_CRI)));
        let file = self.registry_file();
        let template =
            self.distribution.template.filter(|_| self.main == Path::new(self.distribution.config));
        ConfigPathEdit {
            file: template.map_or(file.into(), PathBuf::from),
            plugin: if uses_2x_table { IMAGES } else { CRI },
            needs_version: self.merged.format < Some(2),
            hosts_dir: hosts_dir.into(),
        }
    }

    /// The file whose registry settings win over those of the others.
    fn registry_file(&self) -> &Path {
        let decides = |file: &&File| {
            if self.rules < Version(2, 0) {
                [SHORT_CRI, CRI].iter().any(|name| file.plugin(name).is_object())
            } else {
                [SHORT_CRI, CRI, IMAGES].iter().any(|name| file.plugin(name)["registry"].is_object())
            }
        };
        self.files.iter().rev().find(decides).map_or(&self.main, |file| &file.path)
    }

    fn registry(&self) -> &Value {
        &self.merged.images["registry"]
    }

    pub(super) fn config_path(&self) -> Option<&str> {
        let default = (self.rules >= Version(2, 2)).then_some(DEFAULT_CONFIG_PATH_FROM_2_2);
        self.registry()["config_path"].as_str().filter(|path| !path.is_empty()).or(default)
    }

    /// From 2.1 on it does, unless a setting needs the older local pull. Only that one splits a colon list.
    fn pulls_through_transfer_service(&self) -> bool {
        let images = &self.merged.images;
        let is_local = images["use_local_image_pull"] == true
            || images["discard_unpacked_layers"] == true
            || images["image_pull_with_sync_fs"] == true
            || images["disable_snapshot_annotations"] == false
            || images["max_concurrent_downloads"].as_i64().is_some_and(|count| count != 3)
            || ["configs", "auths"].into_iter().any(|key| is_filled(&self.registry()[key]));
        !is_local && self.rules >= Version(2, 1)
    }
}

/// Whether `hosts_dir` is in the list, and no directory before it has a `_default` that hides it.
fn leads_to(host: &Host, config_path: &str, hosts_dir: &Path) -> bool {
    let listed = directories(config_path);
    let position = listed.iter().position(|dir| host.locate(dir) == host.locate(hosts_dir));
    position.is_some_and(|end| listed[..end].iter().all(|dir| !host.exists(dir.join(super::DEFAULT))))
}

fn directories(config_path: &str) -> Vec<PathBuf> {
    config_path.split(':').filter(|dir| !dir.is_empty()).map(|dir| without_revision(dir.into())).collect()
}

fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

fn is_filled(table: &Value) -> bool {
    entries(table).next().is_some()
}
