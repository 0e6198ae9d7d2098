//! Evidence: who asked, as whom, and what came back. No I/O.
//!
//! A status of 200 proves nothing, since gateways and captive portals send one to every request. An answer counts as
//! the registry's word only if it is provably the object that was asked for.

use std::{sync::Arc, time::Duration};

use nearpull_oci::{Digest, MAX_MANIFEST_SIZE, Manifest, Name, Reference};
use nearpull_policy::Visibility;
use nearpull_upstream::Identity;
use tokio::time::Instant;

use crate::query::{Caller, Query};

/// Who asked, and as whom the request went. Only [`super::Authorities`] makes one, as it sends the request.
#[derive(Debug, Clone)]
pub struct Requester {
    caller: Caller,
    name: Name,
    identity: Identity,
    asked: Instant,
}

/// What an answer said of its object.
#[derive(Debug, Clone, Default)]
pub struct Description {
    pub size: Option<u64>,
    pub media_type: Option<String>,
    /// Present if the manifest had to be downloaded to learn about it.
    pub manifest: Option<Arc<Manifest>>,
}

#[derive(Debug, Clone)]
pub struct Evidence {
    query: Query,
    identity: Identity,
    asked: Instant,
    description: Description,
    is_proof: bool,
}

pub fn visibility_of(identity: &Identity) -> Visibility {
    match identity {
        Identity::Anonymous => Visibility::Anyone,
        Identity::Caller { .. } => Visibility::Credential,
        Identity::ClientAuth | Identity::Node => Visibility::Node,
    }
}

impl Requester {
    pub(super) fn new(caller: &Caller, name: &Name, identity: Identity, asked: Instant) -> Self {
        Self { caller: caller.clone(), name: name.clone(), identity, asked }
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The answer to a HEAD is proof if it names a digest, and the right one where `reference` is a digest itself.
    pub(super) fn saw_manifest_head(
        self,
        reference: &Reference,
        digest: Option<Digest>,
        description: Description,
    ) -> Option<Evidence> {
        let digest =
            digest.filter(|digest| !matches!(reference, Reference::Digest(asked) if asked != digest))?;
        let size = description.size.filter(|size| (1..=MAX_MANIFEST_SIZE as u64).contains(size));
        let query = Query::manifest(&self.caller, &self.name, &digest);
        Some(self.evidence(query, Description { size, ..description }, true))
    }

    /// A [`Manifest`] has been parsed and hashed, which is proof.
    pub(super) fn saw_manifest(self, manifest: Manifest) -> Evidence {
        let query = Query::manifest(&self.caller, &self.name, manifest.digest());
        let description = Description {
            size: Some(manifest.bytes().len() as u64),
            media_type: Some(manifest.media_type().to_owned()),
            manifest: Some(Arc::new(manifest)),
        };
        self.evidence(query, description, true)
    }

    /// The headers of an answer about the object of `query`. This is no proof until [`Evidence::borne_out_by`].
    pub fn saw_headers(self, query: &Query, size: Option<u64>) -> Evidence {
        let query =
            Query { caller: self.caller.clone(), name: self.name.clone(), object: query.object.clone() };
        self.evidence(query, Description { size, ..Description::default() }, false)
    }

    fn evidence(self, query: Query, description: Description, is_proof: bool) -> Evidence {
        Evidence { query, identity: self.identity, asked: self.asked, description, is_proof }
    }
}

impl Evidence {
    pub fn query(&self) -> &Query {
        &self.query
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(super) fn is_proof(&self) -> bool {
        self.is_proof
    }

    pub(super) fn age(&self) -> Duration {
        self.asked.elapsed()
    }

    pub(super) fn visibility(&self) -> Visibility {
        visibility_of(&self.identity)
    }

    /// This as proof, given that the object with the right digest has `size` bytes.
    pub(super) fn borne_out_by(&self, size: u64) -> Option<Self> {
        let description = Description { size: Some(size), ..self.description.clone() };
        let proof = Self { description, is_proof: true, ..self.clone() };
        self.description.size.is_none_or(|stated| stated == size).then_some(proof)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Origin;

    fn requester() -> Requester {
        let name = "registry.example/app".parse().unwrap();
        Requester::new(&Caller::anonymous(Origin::Node), &name, Identity::Anonymous, Instant::now())
    }

    #[test]
    fn a_head_proves_something_only_if_it_names_the_manifest() {
        let (wanted, other) = (Digest::sha256(b"wanted"), Digest::sha256(b"other"));
        let (by_tag, by_digest) = (Reference::Tag("v1".parse().unwrap()), Reference::Digest(wanted.clone()));
        let proves = |reference, digest: Option<&Digest>| {
            requester().saw_manifest_head(reference, digest.cloned(), Description::default()).is_some()
        };
        assert!(proves(&by_tag, Some(&other)) && proves(&by_digest, Some(&wanted)));
        assert!(!proves(&by_tag, None) && !proves(&by_digest, None) && !proves(&by_digest, Some(&other)));
    }

    #[test]
    fn a_blobs_headers_become_proof_only_if_the_verified_blob_has_their_size() {
        let query = Query::blob(&requester().caller, &requester().name, &Digest::sha256(b"layer"));
        let evidence = requester().saw_headers(&query, Some(29));
        assert!(!evidence.is_proof() && evidence.borne_out_by(4096).is_none());
        assert!(evidence.borne_out_by(29).is_some_and(|proof| proof.is_proof()));
    }
}
