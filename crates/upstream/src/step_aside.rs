//! Leaving a request to the runtime when nearpull cannot do exactly what the runtime would have done.
//!
//! containerd starts at its first host for every object. So if only a tag is refused, the runtime resolves the tag
//! itself and then comes back for the manifest and the layers, which are the same from any source.

use std::{fmt, path::Path, sync::Arc};

use nearpull_oci::{Reference, Resource};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Tags,
    All,
}

/// Which of a registry's requests nearpull leaves to the runtime, and why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepAside {
    pub scope: Scope,
    pub reason: Arc<str>,
}

impl StepAside {
    pub(crate) fn all(reason: impl Into<Arc<str>>) -> Self {
        Self { scope: Scope::All, reason: reason.into() }
    }

    pub(crate) fn tags(reason: impl Into<Arc<str>>) -> Self {
        Self { scope: Scope::Tags, reason: reason.into() }
    }

    pub(crate) fn in_file(self, file: &Path) -> Self {
        Self { reason: format!("{}: {}", file.display(), self.reason).into(), ..self }
    }

    pub fn covers(&self, resource: &Resource) -> bool {
        self.scope == Scope::All || is_tag(resource)
    }
}

impl fmt::Display for StepAside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.scope {
            Scope::Tags => "tags",
            Scope::All => "pulls",
        };
        write!(f, "nearpull leaves {what} to the runtime: {}", self.reason)
    }
}

pub fn is_tag(resource: &Resource) -> bool {
    matches!(resource, Resource::Manifest(Reference::Tag(_)))
}
