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

    /// A policy under which some image of the registry must be signed, and whether all that any asks for is sigstore's.
    pub(super) fn requiring_signatures(&self, registry: &Registry) -> Option<(&Path, bool)> {
        let (path, _) = self.0.iter().find(|(_, policy)| signatures(policy, registry).next().is_some())?;
        let mut all = self.0.iter().flat_map(|(_, policy)| signatures(policy, registry));
        Some((path, all.all(|kind| kind == "sigstoreSigned")))
    }
}

/// The scopes that hold for a whole registry, the narrowest first.
pub(super) fn widening_scopes(registry: &Registry) -> impl Iterator<Item = String> {
    let host = registry.host();
    [registry.to_string()]
        .into_iter()
        .chain(host.match_indices('.').map(|(dot, _)| format!("*{}", &host[dot..])))
}

/// The kinds of signature that the policy asks of the registry's images.
fn signatures<'a>(policy: &'a Value, registry: &Registry) -> impl Iterator<Item = &'a str> + use<'a> {
    let scopes = &policy["transports"]["docker"];
    let whole = widening_scopes(registry)
        .chain([String::new()])
        .find_map(|scope| scopes.get(scope))
        .unwrap_or(&policy["default"]);
    let start = format!("{registry}/");
    let narrower =
        scopes.as_object().into_iter().flatten().filter(move |(scope, _)| scope.starts_with(&start));
    let requirements = narrower.map(|(_, list)| list).chain([whole]).filter_map(Value::as_array).flatten();
    let kinds = requirements.map(|requirement| requirement["type"].as_str().unwrap_or_default());
    kinds.filter(|kind| !["insecureAcceptAnything", "reject"].contains(kind))
}
