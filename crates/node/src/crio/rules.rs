use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use nearpull_oci::Registry;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, TableLike, value};

use super::DROP_IN;
use crate::{Finding, Host};

const MAIN: &str = "/etc/containers/registries.conf";
const DROP_INS: &str = "/etc/containers/registries.conf.d";

/// One `[[registry]]` table.
#[derive(Clone)]
pub(super) struct Rule {
    pub(super) prefix: String,
    pub(super) table: Table,
    file: Option<PathBuf>,
}

/// The operator's tables by prefix, as the runtime would merge them without nearpull's drop-in.
pub(super) struct Rules(BTreeMap<String, Rule>);

impl Rules {
    pub(super) fn read(host: &Host) -> Result<Self, Finding> {
        let directory = Path::new(DROP_INS);
        let names = host.list(directory).map_err(|error| Finding::unreadable(directory, error))?;
        let drop_ins = names.iter().filter(|name| name.ends_with(".conf")).map(|name| directory.join(name));
        let mut rules = BTreeMap::new();
        for path in [MAIN.into()].into_iter().chain(drop_ins).filter(|path| path != Path::new(DROP_IN)) {
            let Some(file) = host.read_toml(&path)? else { continue };
            let tables = tables(file.get("registry")).into_iter().chain(version_1_tables(&file));
            // Within a file the first table for a prefix counts; between files, the last.
            for table in tables.rev() {
                let name = |key| table.get(key).and_then(Item::as_str).filter(|name| !name.is_empty());
                let Some(prefix) = name("prefix").or(name("location")) else { continue };
                let prefix = prefix.trim_end_matches('/').to_owned();
                rules.insert(prefix.clone(), Rule { prefix, table, file: Some(path.clone()) });
            }
        }
        Ok(Self(rules))
    }

    /// The table for the registry as a whole: its own, else one made from the longest wildcard, else a plain one.
    pub(super) fn governing(&self, registry: &Registry) -> Rule {
        if let Some(rule) = self.0.get(registry.as_str()) {
            return rule.clone();
        }
        let covers =
            |rule: &&Rule| rule.prefix.strip_prefix('*').is_some_and(|end| registry.host().ends_with(end));
        let wildcard = self.0.values().filter(covers).max_by_key(|rule| rule.prefix.len());
        let mut table = wildcard.map_or_else(Table::new, |rule| rule.table.clone());
        table["prefix"] = value(registry.as_str());
        match table.get("location").and_then(Item::as_str) {
            None | Some("") => table["location"] = value(registry.as_str()),
            Some(_) => {}
        }
        Rule { prefix: registry.to_string(), table, file: None }
    }

    /// Every table that decides some of the registry's images.
    pub(super) fn for_registry(&self, registry: &Registry) -> Vec<Rule> {
        let start = format!("{registry}/");
        let narrower = self.0.values().filter(|rule| rule.prefix.starts_with(&start)).cloned();
        [self.governing(registry)].into_iter().chain(narrower).collect()
    }
}

impl Rule {
    /// Whether its images come from where their names say, and from nowhere else.
    pub(super) fn is_plain(&self) -> bool {
        let location = self.table.get("location").and_then(Item::as_str).map(|it| it.trim_end_matches('/'));
        tables(self.table.get("mirror")).is_empty() && location.is_none_or(|it| it == self.prefix)
    }

    /// The file that sets this table after nearpull's drop-in, and so wins over it.
    pub(super) fn later_file(&self) -> Option<&Path> {
        self.file.as_deref().filter(|file| file.starts_with(DROP_INS) && *file > Path::new(DROP_IN))
    }

    /// The table with nearpull added, unless it is blocked or no path can spell any of its hosts.
    ///
    /// nearpull fetches from the one host that the path names. So it goes directly before each of the operator's
    /// mirrors, standing for that mirror, and then once more for the registry. The order of hosts stays as it was.
    pub(super) fn with_mirror(&self, address: SocketAddr) -> Option<Table> {
        if self.table.get("blocked").and_then(Item::as_bool) == Some(true) {
            return None;
        }
        let theirs = tables(self.table.get("mirror"));
        let mut mirrors = Vec::new();
        for mirror in &theirs {
            let location = mirror.get("location").and_then(Item::as_str);
            mirrors.extend(location.and_then(|location| through_nearpull(mirror.clone(), location, address)));
            mirrors.push(mirror.clone());
        }
        let location = self.table.get("location").and_then(Item::as_str).unwrap_or(&self.prefix);
        mirrors.extend(through_nearpull(Table::new(), location, address));
        (mirrors.len() > theirs.len()).then(|| {
            let mut table = self.table.clone();
            table["mirror"] = Item::ArrayOfTables(mirrors.into_iter().collect());
            table
        })
    }
}

/// `mirror`, changed to reach `location` through nearpull. The runtime sends no `?ns=`, so the host goes in the path.
fn through_nearpull(mut mirror: Table, location: &str, address: SocketAddr) -> Option<Table> {
    let location = location.trim_end_matches('/');
    let (registry, path) = location.split_at(location.find('/').unwrap_or(location.len()));
    let registry = registry.parse::<Registry>().ok()?;
    // The proxy would take a first segment with no dot for part of a Docker Hub name.
    let can_be_spelled = registry.host() == "localhost"
        || (registry.host().contains('.') && !registry.host().starts_with('['));
    let is_nearpull = registry.is_loopback() && registry.port() == Some(address.port());
    (can_be_spelled && !is_nearpull).then(|| {
        mirror["location"] = value(format!("{address}/{}{path}", registry.path_segment()));
        // It would skip verification, and allow plain HTTP.
        mirror.remove("insecure");
        mirror
    })
}

/// Copies of a list's tables, whether written as `[[list]]` or inline, without their place and comments.
fn tables(list: Option<&Item>) -> Vec<Table> {
    let list = list.cloned().and_then(|list| list.into_array_of_tables().ok()).unwrap_or_default();
    let copy = |source: &Table| {
        let mut table = Table::new();
        for (key, item) in TableLike::iter(source) {
            table[key] = match item {
                Item::Value(plain) if !plain.is_array() => value(plain.clone().decorated(" ", "")),
                nested => Item::ArrayOfTables(ArrayOfTables::from_iter(tables(Some(nested)))),
            };
        }
        table
    };
    list.iter().map(copy).collect()
}

/// The first format had lists of names, as `[registries.block]` and `[registries.insecure]`.
fn version_1_tables(file: &DocumentMut) -> Vec<Table> {
    let mut by_name = BTreeMap::<&str, Table>::new();
    for (list, flag) in [("block", "blocked"), ("insecure", "insecure")] {
        let names = file.get("registries").and_then(|lists| lists.get(list)?.get("registries")?.as_array());
        for name in names.into_iter().flatten().filter_map(|name| name.as_str()) {
            let table = by_name.entry(name).or_default();
            table["location"] = value(name);
            table[flag] = value(true);
        }
    }
    by_name.into_values().collect()
}
