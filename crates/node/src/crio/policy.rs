//! Signature policies. The runtime looks signatures up under the name that it pulled from, so a mirror hides them.

use std::path::{Path, PathBuf};

use nearpull_oci::Registry;
use serde_json::Value;

use crate::{Finding, Host};

const FILES: [&str; 2] = ["/etc/containers/policy.json", "/etc/crio/policy.json"];
const PER_NAMESPACE: &str = "/etc/crio/policies";

pub(super) struct Policies(Vec<(PathBuf, Value)>);

impl Policies {
    pub(super) fn read(host: &Host) -> Result<Self, Finding> {
        let directory = Path::new(PER_NAMESPACE);
        let names = host.list(directory).map_err(|error| Finding::unreadable(directory, error))?;
        let per_namespace =
            names.iter().filter(|name| name.ends_with(".json")).map(|name| directory.join(name));
        let mut policies = Vec::new();
        for path in FILES.into_iter().map(PathBuf::from).chain(per_namespace) {
            if let Some(text) = host.read(&path).map_err(|error| Finding::unreadable(&path, error))? {
                let policy = serde_json::from_str(&encoding_rs::UTF_8.decode(text.as_bytes()).0);
                policies.push((path.clone(), policy.map_err(|error| Finding::unreadable(&path, error))?));
            }
        }
        Ok(Self(policies))
    }

    /// A policy under which some image of the registry must be signed.
    pub(super) fn requiring_signatures(&self, registry: &Registry) -> Option<&Path> {
        self.0
            .iter()
            .find(|(_, policy)| requires_signatures(policy, registry))
            .map(|(path, _)| path.as_path())
    }
}

fn requires_signatures(policy: &Value, registry: &Registry) -> bool {
    let scopes = &policy["transports"]["docker"];
    let host = registry.host();
    let wildcards = host.match_indices('.').map(|(dot, _)| format!("*{}", &host[dot..]));
    let mut widening = [registry.to_string()].into_iter().chain(wildcards).chain([String::new()]);
    let whole = widening.find_map(|scope| scopes.get(scope)).unwrap_or(&policy["default"]);

    let start = format!("{registry}/");
    let narrower = scopes.as_object().into_iter().flatten().filter(|(scope, _)| scope.starts_with(&start));
    let mut requirements =
        narrower.map(|(_, list)| list).chain([whole]).filter_map(Value::as_array).flatten();
    requirements
        .any(|requirement| !matches!(requirement["type"].as_str(), Some("insecureAcceptAnything" | "reject")))
}
