//! Loads `config.toml` and its imports, and merges them by the rules of one version of containerd.
//!
//! | containerd | A file with no `version` | An import | The table that counts |
//! |---|---|---|---|
//! | 1.x | Only `plugins.cri` is read | Replaces a plug-in's whole table | `io.containerd.grpc.v1.cri` |
//! | 2.0 to 2.2 | Neither CRI table of 1.x is read | Is merged key by key | `io.containerd.cri.v1.images`, into which a version 2 table is copied |
//! | From 2.3 | It is converted like any other | Is converted, and then merged | The same |

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};
use toml_edit::Item;

use crate::{Finding, Host, Version};

pub(super) const SHORT_CRI: &str = "cri";
pub(super) const CRI: &str = "io.containerd.grpc.v1.cri";
pub(super) const IMAGES: &str = "io.containerd.cri.v1.images";
const DIFF_SERVICE: &str = "io.containerd.service.v1.diff-service";
const MAX_FILES: usize = 256;

pub(super) struct File {
    pub path: PathBuf,
    pub content: Value,
}

impl File {
    /// The file's `version`, if it has one.
    pub(super) fn format(&self) -> Option<i64> {
        self.content["version"].as_i64().filter(|format| *format > 0)
    }

    pub(super) fn plugin(&self, name: &str) -> &Value {
        &self.content["plugins"][name]
    }

    pub(super) fn disabled(&self) -> impl Iterator<Item = &str> {
        strings(&self.content["disabled_plugins"])
    }
}

/// The main file and its imports, breadth first as containerd reads them. It is empty if there is no main file.
pub(super) fn read_files(host: &Host, main: &Path, version: Option<Version>) -> Result<Vec<File>, Finding> {
    let (mut files, mut pending) = (Vec::<File>::new(), VecDeque::from([main.to_owned()]));
    while let Some(path) = pending.pop_front() {
        if files.iter().any(|seen| host.locate(&seen.path) == host.locate(&path)) {
            continue;
        } else if files.len() == MAX_FILES {
            return Err(Finding::unreadable(main, format_args!("it imports over {MAX_FILES} files")));
        }
        let content = match host.read_toml(&path)? {
            Some(document) => to_json(document.as_item()),
            None if files.is_empty() => break,
            None => return Err(rejected(main, format!("the import {} does not exist", path.display()))),
        };
        for import in strings(&content["imports"]) {
            let directory = path.parent().unwrap_or(Path::new("/"));
            if import.contains('*') {
                // 1.6 takes a relative pattern from its working directory, which under systemd is the root.
                let directory =
                    if version.is_some_and(|it| it < Version(1, 7)) { Path::new("/") } else { directory };
                pending.extend(expand(host, &directory.join(import))?);
            } else {
                pending.push_back(directory.join(import));
            }
        }
        files.push(File { path, content });
    }
    Ok(files)
}

/// The files that match a pattern whose last part may be a glob.
fn expand(host: &Host, pattern: &Path) -> Result<Vec<PathBuf>, Finding> {
    let glob = pattern.file_name().and_then(|name| glob::Pattern::new(name.to_str()?).ok());
    let (Some(directory), Some(glob)) = (pattern.parent(), glob) else { return Ok(Vec::new()) };
    let names = host.list(directory).map_err(|error| Finding::of_io(directory, &error))?;
    Ok(names.iter().filter(|name| glob.matches(name)).map(|name| directory.join(name)).collect())
}

/// What containerd makes of the files.
#[derive(Default)]
pub(super) struct Merged {
    /// The `version` that the files end up with. It is absent if none of them gives one.
    pub format: Option<i64>,
    /// The CRI plug-in's image settings, laid out as in version 3.
    pub images: Value,
    /// The settings of the service that applies layers.
    pub diff_service: Value,
    /// The file that switches the CRI plug-in off.
    pub disabled_in: Option<PathBuf>,
}

pub(super) fn merge(files: &[File], version: Version) -> Result<Merged, Finding> {
    if version < Version(2, 0) { merge_as_1x(files, version) } else { merge_as_2x(files, version) }
}

fn merge_as_1x(files: &[File], version: Version) -> Result<Merged, Finding> {
    let format = files.iter().rev().find_map(File::format);
    let has_full_names = format >= Some(2);
    for file in files.iter().filter(|_| has_full_names) {
        if file.format() > Some(2) && file.format() == format && version >= Version(1, 7) {
            return Err(rejected(&file.path, "containerd 1.7 reads only versions 1 and 2".into()));
        }
        let tables = file.content["plugins"].as_object().into_iter().flat_map(Map::keys);
        refuse_short_names(file, tables.map(String::as_str).chain(file.disabled()))?;
    }
    let name = if has_full_names { CRI } else { SHORT_CRI };
    let cri = files.iter().rev().map(|file| file.plugin(name)).find(|table| table.is_object());
    let mut images = cri.cloned().unwrap_or_default();
    if let Some(table) = images.as_object_mut() {
        let nested = table.remove("containerd").unwrap_or_default();
        table.insert("snapshotter".into(), nested["snapshotter"].clone());
    }
    let disabled_in = files.iter().find(|file| file.disabled().any(|it| it == name));
    Ok(Merged {
        format,
        images,
        // It has `sync_fs` from 1.7.26.
        diff_service: files
            .iter()
            .rev()
            .map(|file| file.plugin(DIFF_SERVICE))
            .find(|table| table.is_object())
            .cloned()
            .unwrap_or_default(),
        disabled_in: disabled_in.map(|file| file.path.clone()),
    })
}

fn merge_as_2x(files: &[File], version: Version) -> Result<Merged, Finding> {
    let converts_each_file = version >= Version(2, 3);
    let newest_format = if converts_each_file { 4 } else { 3 };
    let (mut merged, mut plugins) = (Merged::default(), Value::Object(Map::new()));
    for file in files {
        let has_short_names = file.format() < Some(2);
        if file.format() > Some(newest_format) {
            let reason = format!("this containerd reads only versions up to {newest_format}");
            return Err(rejected(&file.path, reason));
        } else if converts_each_file && file.format() > files.iter().find_map(File::format) {
            return Err(rejected(
                &file.path,
                "from containerd 2.3 on, an import may not have a higher version than the main file".into(),
            ));
        } else if !has_short_names {
            refuse_short_names(file, file.disabled())?;
            merged.format = file.format();
        }
        if file.disabled().any(|it| [SHORT_CRI, CRI, IMAGES].contains(&it)) {
            merged.disabled_in = Some(file.path.clone());
        }
        let mut own = file.content["plugins"].as_object().cloned().unwrap_or_default();
        if let Some(table) = own.remove(SHORT_CRI).filter(|_| has_short_names) {
            own.insert(CRI.into(), table);
        }
        let mut own = Value::Object(own);
        if converts_each_file && file.format() < Some(newest_format) {
            migrate(&mut own);
        }
        merge_tables(&mut plugins, own);
    }
    if !converts_each_file && merged.format == Some(2) {
        migrate(&mut plugins);
    }
    Ok(Merged { images: plugins[IMAGES].take(), diff_service: plugins[DIFF_SERVICE].take(), ..merged })
}

/// Copies the image settings from the version 2 table. Each replaces the whole setting of the same name.
fn migrate(plugins: &mut Value) {
    let old = plugins[CRI].take();
    let mut moved = Vec::from(
        ["registry", "max_concurrent_downloads", "image_pull_with_sync_fs"].map(|key| (key, &old[key])),
    );
    // containerd copies these only if the table also lists runtimes.
    if old["containerd"]["runtimes"].is_object() {
        let keys = ["snapshotter", "disable_snapshot_annotations", "discard_unpacked_layers"];
        moved.extend(keys.map(|key| (key, &old["containerd"][key])));
    }
    let mut images = plugins[IMAGES].as_object().cloned().unwrap_or_default();
    images.extend(
        moved
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.into(), value.clone())),
    );
    plugins[IMAGES] = images.into();
}

fn merge_tables(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            from.into_iter()
                .for_each(|(key, value)| merge_tables(into.entry(key).or_insert(Value::Null), value));
        }
        (into, from) => *into = from,
    }
}

fn refuse_short_names<'a>(file: &File, mut names: impl Iterator<Item = &'a str>) -> Result<(), Finding> {
    match names.find(|name| !name.contains('.')) {
        Some(name) => {
            Err(rejected(&file.path, format!("from version 2 on, the plug-in {name:?} needs its full name")))
        }
        None => Ok(()),
    }
}

fn rejected(config: &Path, reason: String) -> Finding {
    Finding::RejectedConfig { config: config.into(), reason }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// A tree that is easier to merge than a TOML document. Kinds of value that no image setting has become null.
fn to_json(item: &Item) -> Value {
    if let Some(table) = item.as_table_like() {
        return table.iter().map(|(key, item)| (key, to_json(item))).collect();
    }
    match item.as_value() {
        Some(toml_edit::Value::String(text)) => text.value().as_str().into(),
        Some(toml_edit::Value::Integer(number)) => (*number.value()).into(),
        Some(toml_edit::Value::Boolean(truth)) => (*truth.value()).into(),
        Some(toml_edit::Value::Array(list)) => list.iter().filter_map(|value| value.as_str()).collect(),
        _ => Value::Null,
    }
}
