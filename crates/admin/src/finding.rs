//! What `doctor` reports. With `--json` it prints these types as they are.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// What the finding is about, such as `disk`.
    pub check: Cow<'static, str>,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Something was not checked, or is as it is by choice.
    Note,
    /// Pulls are served, but less well than they could be.
    Warn,
    /// Pulls fail, or do not reach the cache.
    Fail,
}
