//! Reads a TOML document key by key and collects every mistake, so that one run reports them all.

use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use toml_edit::{Item, TableLike};

use super::{
    ConfigErrors, Value, Variables,
    source::{Source, UnknownKey},
    value::{Limit, Timeout},
};

/// Gives the top table of `text` to `read`, and returns its result if nothing was wrong.
pub fn read<T>(
    file: &Path,
    text: &str,
    variables: Variables<'_>,
    read: impl FnOnce(&mut Table<'_>) -> T,
) -> Result<T, ConfigErrors> {
    let source = Source::parse(file, text, variables)?;
    let value = read(&mut Table::new(&source, String::new(), Some(source.document.as_item())));
    let errors = source.finish();
    if errors.each().next().is_none() { Ok(value) } else { Err(errors) }
}

/// One table, which may be absent. A getter gives `None` for a key that is absent or wrong. When the table is
/// dropped, the keys that nobody asked for are reported.
pub struct Table<'a> {
    source: &'a Source<'a>,
    prefix: String,
    entries: Option<&'a dyn TableLike>,
    span: Option<Range<usize>>,
    asked: Vec<&'a str>,
}

impl<'a> Table<'a> {
    fn new(source: &'a Source<'a>, prefix: String, item: Option<&'a Item>) -> Self {
        let (entries, span) = (item.and_then(Item::as_table_like), item.and_then(Item::span));
        Self { source, prefix, entries, span, asked: Vec::new() }
    }

    pub fn is_present(&self) -> bool {
        self.entries.is_some()
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.is_some_and(|entries| entries.contains_key(key))
    }

    pub fn is_empty_list(&self, key: &str) -> bool {
        self.entries.and_then(|entries| entries.get(key)?.as_array()).is_some_and(|array| array.is_empty())
    }

    /// Reports a mistake at `key`, or at the table's header if the key is absent.
    pub fn reject(&self, key: &str, message: impl fmt::Display) {
        self.source.report(self.line(key), &self.name(key), &message);
    }

    pub fn get<T: Value>(&mut self, key: &'a str) -> Option<T> {
        let value = self.item(key)?.as_value();
        self.scalar(key, value)
    }

    pub fn timeout(&mut self, key: &'a str, default: Duration) -> Duration {
        self.get(key).map_or(default, |Timeout(duration)| duration)
    }

    pub fn limit(&mut self, key: &'a str, default: usize) -> usize {
        self.get(key).map_or(default, |Limit(limit)| limit)
    }

    /// Like [`Self::get`], and a mistake if the table is there without the key.
    pub fn require<T: Value>(&mut self, key: &'a str) -> Option<T> {
        if self.is_present() && !self.has(key) {
            self.reject(key, "this key is required");
        }
        self.get(key)
    }

    /// An array. A single value is a list of one.
    pub fn list<T: Value>(&mut self, key: &'a str) -> Option<Vec<T>> {
        let item = self.item(key)?;
        match item.as_array() {
            Some(array) => Some(array.iter().filter_map(|value| self.scalar(key, Some(value))).collect()),
            None => self.scalar(key, item.as_value()).map(|value| vec![value]),
        }
    }

    /// A path, which starts at the file's directory if it is relative, and at the user's home after `~/`.
    pub fn path(&mut self, key: &'a str) -> Option<PathBuf> {
        self.get(key).map(|path| self.beside_file(path))
    }

    pub fn paths(&mut self, key: &'a str) -> Option<Vec<PathBuf>> {
        Some(self.list(key)?.into_iter().map(|path| self.beside_file(path)).collect())
    }

    pub fn table(&mut self, key: &'a str) -> Table<'a> {
        let item = self.item(key);
        if item.is_some_and(|item| !item.is_table_like()) {
            self.reject(key, format_args!("this must be a table: write [{}]", self.name(key)));
        }
        Table::new(self.source, self.name(key) + ".", item)
    }

    /// `[[key]]` tables, or an array of inline ones.
    pub fn tables(&mut self, key: &'a str) -> Vec<Table<'a>> {
        let Some(item) = self.item(key) else { return Vec::new() };
        let items: Vec<&Item> = (0..).map_while(|index: usize| item.get(index)).collect();
        if !(item.is_array() || item.is_array_of_tables()) || items.iter().any(|item| !item.is_table_like()) {
            self.reject(key, format_args!("this must be a list of tables: write [[{}]]", self.name(key)));
        }
        items.into_iter().map(|item| Table::new(self.source, self.name(key) + ".", Some(item))).collect()
    }

    /// The keys of a table whose keys the user chooses.
    pub fn keys(&self) -> Vec<&'a str> {
        self.entries.into_iter().flat_map(|entries| entries.iter()).map(|(key, _)| key).collect()
    }

    /// An environment variable, which beats the file: `table.variable("NEARPULL_X").or(table.get("x"))`.
    pub fn variable<T: Value>(&self, name: &str) -> Option<T> {
        self.parse_variable(name, &self.variable_text(name)?)
    }

    /// A variable that holds a list, separated by commas.
    pub fn variable_list<T: Value>(&self, name: &str) -> Option<Vec<T>> {
        Some(
            self.variable_text(name)?
                .split_terminator(',')
                .filter_map(|text| self.parse_variable(name, text))
                .collect(),
        )
    }

    fn variable_text(&self, name: &str) -> Option<String> {
        Some((self.source.variables)(name)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn parse_variable<T: Value>(&self, name: &str, text: &str) -> Option<T> {
        T::parse(text.trim()).map_err(|message| self.source.report_variable(name, &message)).ok()
    }

    fn line(&self, key: &str) -> usize {
        self.source.line(self.entries.and_then(|entries| entries.key(key)?.span()).or(self.span.clone()))
    }

    fn item(&mut self, key: &'a str) -> Option<&'a Item> {
        self.asked.push(key);
        self.entries?.get(key)
    }

    fn scalar<T: Value>(&self, key: &str, value: Option<&toml_edit::Value>) -> Option<T> {
        let parsed = match value {
            Some(toml_edit::Value::String(text)) if text.value().contains(char::REPLACEMENT_CHARACTER) => {
                Err("this is not UTF-8; save the file as that".into())
            }
            Some(toml_edit::Value::String(text)) => T::parse(text.value().trim()),
            Some(toml_edit::Value::Integer(number)) => T::parse(&number.value().to_string()),
            Some(toml_edit::Value::Float(number)) => T::parse(&number.value().to_string()),
            Some(toml_edit::Value::Boolean(truth)) => T::parse(&truth.value().to_string()),
            _ => Err("this must be a single value".into()),
        };
        // A value in a long array has a line of its own.
        let line =
            || value.and_then(|it| it.span()).map_or(self.line(key), |span| self.source.line(Some(span)));
        parsed.map_err(|message| self.source.report(line(), &self.name(key), &message)).ok()
    }

    fn beside_file(&self, path: PathBuf) -> PathBuf {
        match path.strip_prefix("~").ok().zip((self.source.variables)("HOME")) {
            Some((rest, home)) => Path::new(&home).join(rest),
            None => self.source.file.parent().unwrap_or(Path::new("")).join(path),
        }
    }

    fn name(&self, key: &str) -> String {
        let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        if is_bare { format!("{}{key}", self.prefix) } else { format!("{}{key:?}", self.prefix) }
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        let unknown = |key: &str| UnknownKey {
            line: self.line(key),
            name: self.name(key),
            table: self.prefix.clone(),
            key: key.into(),
            is_table: self.entries.and_then(|entries| entries.get(key)).is_some_and(Item::is_table_like),
        };
        let unknown_keys = self.keys().into_iter().filter(|key| !self.asked.contains(key)).map(unknown);
        self.source.unknown_keys.borrow_mut().extend(unknown_keys);
        self.source
            .known
            .borrow_mut()
            .extend(self.asked.iter().map(|key| (self.prefix.clone(), key.to_string())));
    }
}
