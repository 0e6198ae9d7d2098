use std::collections::BTreeMap;

use nearpull_oci::Registry;

/// Mirrors in order, for each registry and under `None` for all others.
pub(crate) type Routes = BTreeMap<Option<Registry>, Vec<String>>;

pub(crate) fn own_url(registry: &Registry) -> String {
    if registry.is_docker_hub() {
        "https://registry-1.docker.io".into()
    } else {
        format!("https://{registry}")
    }
}
