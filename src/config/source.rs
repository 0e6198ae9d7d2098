//! A configuration file as text: its encoding, its syntax, and the list of its errors.

use std::{cell::RefCell, collections::BTreeSet, fmt, fs, ops::Range, path::Path};

use toml_edit::Document;

/// Everything that is wrong with a configuration, a line each.
#[derive(Debug, thiserror::Error)]
pub struct ConfigErrors(Vec<String>);

impl ConfigErrors {
    pub fn each(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }
}

impl fmt::Display for ConfigErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [only] => f.write_str(only),
            all => write!(f, "the configuration has {} errors:\n  {}", all.len(), all.join("\n  ")),
        }
    }
}

/// Looks up a variable of the environment.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// UTF-8, unless a byte-order mark says UTF-16. Invalid bytes become U+FFFD, which only a comment may hold.
pub fn read_file(file: &Path) -> Result<String, ConfigErrors> {
    let bytes = fs::read(file).map_err(|error| ConfigErrors(vec![format!("{}: {error}", file.display())]))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A key that no reader asked for.
pub struct UnknownKey {
    pub line: usize,
    /// With its tables, as in `cache.size`.
    pub name: String,
    pub table: String,
    pub key: String,
    pub is_table: bool,
}

pub struct Source<'a> {
    pub file: &'a Path,
    pub variables: Variables<'a>,
    pub document: Document<String>,
    /// Every key that was asked for, after the name of its table.
    pub known: RefCell<Vec<(String, String)>>,
    pub unknown_keys: RefCell<Vec<UnknownKey>>,
    /// With their lines. A variable has none.
    errors: RefCell<Vec<(usize, String)>>,
}

impl<'a> Source<'a> {
    pub fn parse(file: &'a Path, text: &str, variables: Variables<'a>) -> Result<Self, ConfigErrors> {
        let document = Document::parse(text.to_owned()).map_err(|error| {
            // The error's own display quotes the line, which may hold a secret.
            let (line, cause) = (line_at(text, error.span()), error.message().replace('\n', "; "));
            let invisible = text.lines().nth(line - 1).and_then(|line| line.chars().find(is_invisible));
            let hint = invisible.map(|it| format!("; the line holds an invisible U+{:04X}", u32::from(it)));
            ConfigErrors(vec![format!("{}:{line}: {cause}{}", file.display(), hint.unwrap_or_default())])
        })?;
        let (known, unknown_keys, errors) = Default::default();
        Ok(Self { file, variables, document, known, unknown_keys, errors })
    }

    pub fn line(&self, span: Option<Range<usize>>) -> usize {
        line_at(self.document.raw(), span)
    }

    pub fn report(&self, line: usize, name: &str, message: &dyn fmt::Display) {
        self.errors.borrow_mut().push((line, format!("{}:{line}: {name}: {message}", self.file.display())));
    }

    pub fn report_variable(&self, name: &str, message: &str) {
        self.errors.borrow_mut().push((usize::MAX, format!("{name}: {message}")));
    }

    /// In the order of the file.
    pub fn finish(&self) -> ConfigErrors {
        for unknown in self.unknown_keys.take() {
            self.report(unknown.line, &unknown.name, &advice(&unknown, &self.known.borrow()));
        }
        let mut errors = self.errors.take();
        errors.sort_by_key(|(line, _)| *line);
        errors.dedup();
        ConfigErrors(errors.into_iter().map(|(_, mistake)| mistake).collect())
    }
}

/// Such as a no-break space that was copied from a web page.
fn is_invisible(it: &char) -> bool {
    (it.is_whitespace() && !matches!(it, ' ' | '\t'))
        || matches!(*it, '\u{feff}' | char::REPLACEMENT_CHARACTER)
}

fn line_at(text: &str, span: Option<Range<usize>>) -> usize {
    1 + text.bytes().take(span.map_or(0, |span| span.start)).filter(|byte| *byte == b'\n').count()
}

/// A slip of the finger, else the right key in the wrong table, else a wider guess, else what there is.
fn advice(unknown: &UnknownKey, known: &[(String, String)]) -> String {
    let own: Vec<&str> =
        known.iter().filter(|(table, _)| *table == unknown.table).map(|(_, key)| &**key).collect();
    let likeness = |key: &&str| (strsim::jaro_winkler(&unknown.key.to_lowercase(), key) * 100.0) as u32;
    let alike = |least| own.iter().copied().max_by_key(likeness).filter(|key| likeness(key) >= least);
    let place = |table: &String| match table.strip_suffix('.') {
        Some(table) => format!("under [{table}]"),
        None => "above the first table".into(),
    };
    let places: BTreeSet<String> =
        known.iter().filter(|(_, key)| *key == unknown.key).map(|it| place(&it.0)).collect();
    if let Some(key) = alike(if places.is_empty() { 80 } else { 90 }) {
        format!("unknown key; did you mean {key}?")
    } else if !places.is_empty() {
        format!("unknown key; it belongs {}", Vec::from_iter(places).join(" or "))
    } else if unknown.is_table && unknown.table.starts_with("registry.") {
        "unknown table; a name with dots needs quotes, as in [registry.\"docker.io\"]".into()
    } else {
        format!("unknown key; this table takes {}", own.join(", "))
    }
}
