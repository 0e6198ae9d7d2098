use std::{
    ffi::OsString,
    fs,
    io::{self, ErrorKind},
    path::{Component, Path, PathBuf},
};

use toml_edit::{Document, DocumentMut};

use crate::{Finding, Settings, finding::NotMounted};

const MAX_LINKS: usize = 40;

/// The node's file system, which a container sees below some directory. Paths are as the node spells them.
pub(crate) struct Host {
    root: PathBuf,
    mounted: Vec<PathBuf>,
}

impl Host {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self { root: settings.host_root.clone(), mounted: settings.mounted.clone() }
    }

    /// Whether this process sees what the node has at `path`. If not, a missing file proves nothing.
    pub(crate) fn sees(&self, path: &Path) -> bool {
        let located = self.locate(path);
        self.mounted.is_empty() || self.mounted.iter().any(|dir| located.starts_with(self.locate(dir)))
    }

    fn locate_visible(&self, path: &Path) -> io::Result<PathBuf> {
        if self.sees(path) { Ok(self.locate(path)) } else { Err(io::Error::other(NotMounted)) }
    }

    /// Where this process finds `path`. Symbolic links are followed as the node would follow them.
    pub(crate) fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut done = PathBuf::new();
        let mut rest = path.as_ref().to_path_buf();
        let mut links = 0;
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return self.root.join(done) };
            let mut next = parts.as_path().to_path_buf();
            match part {
                Component::RootDir => done.clear(),
                Component::ParentDir => _ = done.pop(),
                Component::Normal(name) => match fs::read_link(self.root.join(&done).join(name)) {
                    Ok(target) if links < MAX_LINKS => {
                        links += 1;
                        next = target.join(next);
                    }
                    _ => done.push(name),
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = next;
        }
    }

    /// A path below a directory that this user may not enter is taken to exist.
    pub(crate) fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path).try_exists().unwrap_or_else(|error| error.kind() == ErrorKind::PermissionDenied)
    }

    /// Whether this process may create files in `directory`, or create it.
    pub(crate) fn may_write(&self, directory: &Path) -> bool {
        let located = self.locate(directory);
        let nearest = located.ancestors().find(|it| it.exists());
        self.sees(directory)
            && nearest.is_some_and(|it| rustix::fs::access(it, rustix::fs::Access::WRITE_OK).is_ok())
    }

    /// The file's text, or `None` if there is no such file.
    pub(crate) fn read(&self, path: &Path) -> io::Result<Option<String>> {
        match fs::read_to_string(self.locate_visible(path)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    pub(crate) fn read_toml(&self, path: &Path) -> Result<Option<DocumentMut>, Finding> {
        let text = self.read(path).map_err(|error| Finding::of_io(path, &error))?;
        let parse = |text: String| parse_toml(&text).map(Document::into_mut);
        text.map(parse).transpose().map_err(|reason| Finding::unreadable(path, reason))
    }

    /// The names in a directory, sorted. A missing directory is empty.
    pub(crate) fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(self.locate_visible(dir)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let names: Vec<OsString> = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        let mut names: Vec<String> = names.into_iter().filter_map(|name| name.into_string().ok()).collect();
        names.sort_unstable();
        Ok(names)
    }
}

/// The error gives the line's number and not its text, which may hold a password.
pub(crate) fn parse_toml(text: &str) -> Result<Document<&str>, String> {
    Document::parse(text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        format!("line {}: {}", before.matches('\n').count() + 1, error.message().trim())
    })
}

/// `text` as a string that TOML, YAML and JSON all read back unchanged.
pub(crate) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
