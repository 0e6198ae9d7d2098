//! One directory of the hosts directory, and the edits that put nearpull into it and take it out again.

use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use super::{
    block::{self, Extent},
    validity::{OperatorsFile, Validity},
};
use crate::{
    Change, Finding, Host, Settings, Version,
    host::{parse_toml, quoted},
};

pub(super) const HOSTS_FILE: &str = "hosts.toml";

/// One registry's directory, or `_default`: as it is, and as it would be without nearpull.
pub(super) struct Directory {
    pub(super) path: PathBuf,
    /// `hosts.toml` as it is on disk.
    current: Option<String>,
    /// `hosts.toml` without nearpull.
    original: Option<String>,
    /// What containerd takes from `original`, which is nothing if it ignores the file.
    settings: DocumentMut,
    validity: Validity,
    /// Whether containerd, without nearpull, uses the directory's `*.crt` and `*.cert` files.
    uses_certificate_files: bool,
    /// The names of the other files.
    files: Vec<String>,
    /// Whether the directory would exist without nearpull.
    pub(super) is_operators: bool,
}

impl Directory {
    /// The directory need not exist.
    pub(super) fn read(host: &Host, path: PathBuf, version: Option<Version>) -> Result<Self, Finding> {
        let (file, existed) = (path.join(HOSTS_FILE), host.exists(&path));
        let mut files = host.list(&path).map_err(|error| Finding::of_io(&path, &error))?;
        files.retain(|name| name != HOSTS_FILE && !name.starts_with(".nearpull"));
        let current = host.read(&file).map_err(|error| Finding::of_io(&file, &error))?;

        // Only the operator's part must parse. A key that they add may clash with one of the block, which then yields.
        let unreadable = |reason| Finding::unreadable(&file, reason);
        let text = current.as_deref().unwrap_or_default();
        let (rest, extent) = block::strip(text).map_err(unreadable)?;
        let with_line_in_file = |reason| parse_toml(text).err().unwrap_or(reason);
        let parsed = parse_toml(&rest).map_err(with_line_in_file);
        let written = parsed.map_err(unreadable)?.into_mut();

        let operators_file =
            OperatorsFile { host, directory: &path, files: &files, text: &rest, settings: &written };
        let validity = operators_file.validity(version);
        let settings = if matches!(validity, Validity::Ignored(_)) { DocumentMut::new() } else { written };
        let may_be_ignored = version < Some(Version(2, 0)) && !settings.contains_key("host");
        let uses_certificate_files = settings.is_empty() || (may_be_ignored && validity == Validity::Obeyed);

        let created = extent.filter(|extent| *extent != Extent::Block && rest.trim().is_empty());
        let original = (current.is_some() && created.is_none()).then_some(rest);
        let is_ours = matches!(created, Some(Extent::Directory | Extent::Copy)) && files.is_empty();
        // Another agent may add or remove its directory meanwhile, which must not pass for an operator's without the file.
        let is_operators = !is_ours && (current.is_some() || (existed && host.exists(&path)));
        Ok(Self { path, current, original, settings, validity, uses_certificate_files, files, is_operators })
    }

    /// Why an entry for nearpull in this file would do nothing, or would change what the rest of the file does.
    pub(super) fn why_stay_out(&self) -> Option<&'static str> {
        match self.validity {
            Validity::Obeyed => None,
            Validity::Ignored(reason) | Validity::Uncertain(reason) => Some(reason),
        }
    }

    pub(super) fn is_uncertain(&self) -> bool {
        matches!(self.validity, Validity::Uncertain(_))
    }

    /// Whether the file has a top-level `server`. containerd reads the key in any case of letters.
    pub(super) fn has_server_key(&self) -> bool {
        self.settings.iter().any(|(key, _)| key.eq_ignore_ascii_case("server"))
    }

    /// The certificates that the file names and that this process cannot copy for the proxy.
    pub(super) fn unmounted_certificates(&self, host: &Host) -> Vec<Finding> {
        let mut findings = Vec::new();
        _ = self.relocated(|path| {
            findings.extend((!host.sees(path)).then(|| Finding::NotMounted { path: path.into() }));
            path.into()
        });
        findings
    }

    pub(super) fn file(&self) -> PathBuf {
        self.path.join(HOSTS_FILE)
    }

    /// The operator's mirrors, in order.
    pub(super) fn mirrors(&self) -> Vec<String> {
        mirrors_in(&self.settings)
    }

    /// The mirrors that containerd tries now, in order.
    pub(super) fn current_mirrors(&self) -> Vec<String> {
        let text = self.current.as_deref().unwrap_or_default();
        parse_toml(text).map(|file| mirrors_in(&file)).unwrap_or_default()
    }

    /// The change that takes nearpull out.
    pub(super) fn restored(&self) -> Option<Change> {
        self.change_to(self.original.clone())
    }

    /// nearpull's table for this directory.
    pub(super) fn entry_for(&self, settings: &Settings) -> String {
        block::entry(settings.mirror, settings.certificate(self.current.as_deref()))
    }

    /// The change that makes `table` the first mirror.
    pub(super) fn with_mirror(&self, table: &str) -> Result<Option<Change>, Finding> {
        let extent = match (&self.original, self.is_operators) {
            (Some(_), _) => Extent::Block,
            (None, true) => Extent::File,
            (None, false) => Extent::Directory,
        };
        let lines = block::mark(&(self.certificate_keys() + &self.entry(table)), extent);
        let text = self.insert(self.original.as_deref().unwrap_or_default(), &lines)?;
        Ok(self.change_to(Some(text)))
    }

    /// The change that makes this directory repeat `source`, which it hides from containerd, with `table` first.
    pub(super) fn as_copy_of(&self, source: &Self, table: Option<&str>) -> Result<Option<Change>, Finding> {
        let mut text = source.relocated(|file| file.into())?.to_string();
        if let Some(table) = table {
            text = source.insert(&text, &source.entry(table))?;
        }
        let change = self.change_to(Some(block::mark(&text, Extent::Copy)));
        Ok(change.map(|change| change.with_access_of(source.file())))
    }

    /// The operator's settings as a `hosts.toml` for another directory. `place` maps each certificate's full path.
    pub(super) fn relocated(&self, mut place: impl FnMut(&Path) -> PathBuf) -> Result<DocumentMut, Finding> {
        let text = self.insert(&self.settings.to_string(), &self.certificate_keys())?;
        let mut file =
            parse_toml(&text).map_err(|reason| Finding::unreadable(&self.file(), reason))?.into_mut();
        let mut relocate = |table: &mut dyn TableLike| {
            for key in ["ca", "client"] {
                if let Some(paths) = table.get_mut(key).and_then(Item::as_value_mut) {
                    map_paths(paths, &mut |path| place(&self.path.join(path)));
                }
            }
        };
        relocate(file.as_table_mut());
        // containerd 1.x ignores a file that has no [host] table, and must treat the copy as it treats this directory.
        if !self.is_uncertain() {
            file.entry("host").or_insert(Item::Table(Table::new()));
        }
        let hosts = file.get_mut("host").and_then(Item::as_table_like_mut);
        for (_, host) in hosts.into_iter().flat_map(TableLike::iter_mut) {
            host.as_table_like_mut().map(&mut relocate);
        }
        Ok(file)
    }

    /// nearpull's table, after a key that keeps the registry as the fallback where that needs saying. The containerd
    /// of k3s and RKE2 drops the registry once a host is listed, unless there is a `server`. To every containerd an
    /// empty one means the registry.
    fn entry(&self, table: &str) -> String {
        let needs_server = self.mirrors().is_empty() && !self.has_server_key();
        format!("{}{}", if needs_server { "server = \"\"\n" } else { "" }, table)
    }

    fn change_to(&self, text: Option<String>) -> Option<Change> {
        Some(Change::between(self.file(), self.current.clone(), text)?.with_directory(!self.is_operators))
    }

    fn insert(&self, text: &str, lines: &str) -> Result<String, Finding> {
        let is_plain = |item: &Item| item.as_table().is_some_and(|table| !table.is_dotted());
        let all_plain =
            |item| is_plain(item) && item.as_table().into_iter().flatten().all(|host| is_plain(host.1));
        if !self.settings.get("host").is_none_or(all_plain) {
            let reason = "its hosts have no order, since they are not written as [host.\"...\"] tables";
            return Err(Finding::unreadable(&self.file(), reason));
        }
        block::insert(text, lines).map_err(|reason| Finding::unreadable(&self.file(), reason))
    }

    /// containerd reads Docker-style certificate files only where it finds no usable `hosts.toml`. These keys name them.
    fn certificate_keys(&self) -> String {
        let authorities = self.files.iter().filter(|name| name.ends_with(".crt")).map(|name| quoted(name));
        let clients = self.files.iter().filter_map(|name| {
            let key = format!("{}.key", name.strip_suffix(".cert")?);
            let key = if self.files.contains(&key) { &key } else { "" };
            Some(format!("[{}, {}]", quoted(name), quoted(key)))
        });
        let keys: [(&str, Vec<String>); 2] = [("ca", authorities.collect()), ("client", clients.collect())];
        let is_unset = |key| self.uses_certificate_files && !self.settings.contains_key(key);
        keys.iter()
            .filter(|(key, files)| !files.is_empty() && is_unset(key))
            .map(|(key, files)| format!("{key} = [{}]\n", files.join(", ")))
            .collect()
    }
}

fn mirrors_in(file: &Table) -> Vec<String> {
    let hosts = file.get("host").and_then(Item::as_table_like);
    hosts.into_iter().flat_map(TableLike::iter).map(|(url, _)| url.into()).collect()
}

fn map_paths(value: &mut Value, map: &mut dyn FnMut(&str) -> PathBuf) {
    match value {
        Value::String(path) if !path.value().is_empty() => {
            *value = map(path.value()).to_string_lossy().as_ref().into();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| map_paths(item, map)),
        _ => {}
    }
}
