//! The `[bucket]` section. Credentials are not here, but in the variables that each cloud's tools read.

use std::time::Duration;

use nearpull_bucket::{BucketUrl, Endpoint, Settings};
use nearpull_upstream::RegistrySettings;

use super::{Table, Value};

/// As for a mirror.
const TIMEOUT: Duration = Duration::from_secs(2);

pub fn read(mut table: Table<'_>, upstream: &RegistrySettings) -> Option<Settings> {
    let (url, endpoint, private) = (table.get("url"), table.get("endpoint"), table.get("private"));
    // Enough of the answer timeout must be left for the registry.
    let timeout = table.timeout("timeout", TIMEOUT.min(upstream.tuning.answer_timeout / 4));
    if table.has("endpoint") && !table.has("url") {
        table.reject("url", "name the bucket at that endpoint, such as s3://images");
    }
    let ca_files = upstream.host.ca_files.clone();
    Some(Settings { url: url?, endpoint, private: private.unwrap_or(false), timeout, ca_files })
}

impl Value for BucketUrl {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

impl Value for Endpoint {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}
