//! A prefetch spends no registry quota that the pull would not have spent. Registries count GETs of manifests.

use http::Method;
use nearpull_oci::{Name, Resource};
use nearpull_upstream::{Endpoint, Error, Request, Upstreams};

use crate::query::{Caller, Origin};

/// Refuses a request to the registry that a prefetch must leave to the pull. The cache, peers and mirrors may still
/// supply the manifest.
pub fn check(
    upstreams: &Upstreams,
    registry: &Endpoint,
    caller: &Caller,
    name: &Name,
    request: &Request,
) -> Result<(), Error> {
    let (Origin::Prefetch(_), &Method::GET, Resource::Manifest(_)) =
        (caller.origin, &request.method, &request.resource)
    else {
        return Ok(());
    };
    // A registry states its quota in its answer to a HEAD too, and a HEAD has come first.
    let has_quota = || name.registry.is_docker_hub() || registry.rate_limit().is_some();
    if upstreams.settings().of(&name.registry).challenge_first && caller.credential.is_none() {
        let cause =
            "with challenge_first, a manifest is downloaded on the quota of the pod's own credentials";
        Err(Error::LoginWanted(cause.into()))
    } else if caller.is_guess() && has_quota() {
        Err(Error::Forbidden(
            "the registry counts downloads of manifests, and a guess spends no quota".into(),
        ))
    } else {
        Ok(())
    }
}
