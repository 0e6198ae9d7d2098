//! Whether containerd obeys an operator's `hosts.toml`.
//!
//! containerd logs a file that it rejects, and then pulls as if the directory held certificates only. nearpull's block
//! must not make such a file valid, since its stale settings would then take effect.

use std::path::Path;

use nearpull_oci::Registry;
use toml_edit::{Item, Table, TableLike};

use crate::{Host, Version};

const NO_HOST_TABLE: &str =
    "containerd 1.x ignores a file with no [host] table, and an entry would activate it";
const UNKNOWN_VERSION: &str = "containerd 1.x ignores a file with no [host] table, and an entry would activate \
                               it. If this is containerd 2, set runtime.containerd_version";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Validity {
    Obeyed,
    Ignored(&'static str),
    /// It depends on containerd's version, which is not known.
    Uncertain(&'static str),
}

/// A `hosts.toml` without nearpull's block, and its directory.
pub(super) struct OperatorsFile<'a> {
    pub host: &'a Host,
    pub directory: &'a Path,
    /// The names of the directory's other files.
    pub files: &'a [String],
    pub text: &'a str,
    pub settings: &'a Table,
}

impl OperatorsFile<'_> {
    pub(super) fn validity(&self, version: Option<Version>) -> Validity {
        let is_2x = version.map(|version| version >= Version(2, 0));
        let is_known = |capability: &str| match capability.to_ascii_lowercase().as_str() {
            "pull" | "push" | "resolve" => true,
            "referrers" => version.is_none_or(|version| version >= Version(2, 2)),
            _ => false,
        };
        if is_2x == Some(true) && self.text.starts_with('\u{feff}') {
            Validity::Ignored("containerd 2 ignores a file that starts with a byte order mark")
        } else if !self.capabilities().all(is_known) {
            Validity::Ignored("containerd ignores a file with a capability that it does not know")
        } else if is_2x == Some(true) || self.settings.contains_key("host") || self.is_harmless() {
            Validity::Obeyed
        } else if is_2x.is_some() {
            Validity::Ignored(NO_HOST_TABLE)
        } else {
            Validity::Uncertain(UNKNOWN_VERSION)
        }
    }

    fn capabilities(&self) -> impl Iterator<Item = &str> {
        let hosts =
            self.settings.get("host").and_then(Item::as_table_like).into_iter().flat_map(TableLike::iter);
        let lists =
            hosts.map(|(_, host)| host.get("capabilities")).chain([self.settings.get("capabilities")]);
        lists.flatten().flat_map(strings)
    }

    /// Whether every pull that works while the file is ignored works the same once it is obeyed.
    fn is_harmless(&self) -> bool {
        self.settings.iter().all(|(key, item)| match key {
            "server" => item.as_str().is_some_and(|url| self.is_default_server(url)),
            "ca" => self.only_adds_authorities(&strings(item).collect::<Vec<_>>()),
            _ => false,
        })
    }

    fn is_default_server(&self, url: &str) -> bool {
        let registry = self.directory.file_name().and_then(|name| super::registry_of(name.to_str()?));
        let address = url.trim_end_matches('/').trim_end_matches("/v2");
        // On loopback containerd's default skips verification and falls back to HTTP.
        let is_own =
            |registry: Registry| !registry.is_loopback() && address == crate::routes::own_url(&registry);
        url.is_empty() || registry.is_some_and(is_own)
    }

    fn only_adds_authorities(&self, listed: &[&str]) -> bool {
        let listed: Vec<_> = listed.iter().map(|path| self.directory.join(path)).collect();
        let is_certificate = |path: &Path| matches!(self.host.read(path), Ok(Some(text)) if text.contains("-----BEGIN CERTIFICATE-----"));
        let mut in_use = self.files.iter().filter(|name| name.ends_with(".crt"));
        listed.iter().all(|path| is_certificate(path))
            && in_use.all(|name| listed.contains(&self.directory.join(name)))
    }
}

/// A string, or the strings of an array.
fn strings(item: &Item) -> impl Iterator<Item = &str> {
    item.as_str().into_iter().chain(item.as_array().into_iter().flatten().filter_map(|value| value.as_str()))
}
