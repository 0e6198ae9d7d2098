//! The identities that registries have accepted. They are held in memory only.

use std::time::{Duration, SystemTime};

use nearpull_oci::{Digest, Name};
use nearpull_policy::Login;
use nearpull_upstream::{Credential, ExpiringMap, Identity};

const REMEMBERED: usize = 4096;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Holder {
    /// By its fingerprint.
    Credential(Digest),
    Node,
}

impl Holder {
    pub fn of(identity: &Identity) -> Option<Self> {
        match identity {
            Identity::Anonymous => None,
            Identity::Caller { credential, .. } => Some(credential.into()),
            Identity::ClientAuth | Identity::Node => Some(Self::Node),
        }
    }
}

impl From<&Credential> for Holder {
    fn from(credential: &Credential) -> Self {
        Self::Credential(credential.fingerprint())
    }
}

pub struct Logins {
    /// For a whole repository, or for one blob of it.
    accepted: ExpiringMap<(Holder, Name, Option<Digest>), SystemTime>,
}

impl Logins {
    pub fn new() -> Self {
        Self { accepted: ExpiringMap::new(REMEMBERED) }
    }

    /// How `holder` stands with the repository, or with one `blob` of it.
    pub fn get(&self, holder: Holder, name: &Name, blob: Option<&Digest>) -> Login {
        let accepted =
            |blob: Option<&Digest>| self.accepted.get(&(holder.clone(), name.clone(), blob.cloned()));
        Login { accepted: accepted(None).max(blob.and_then(|blob| accepted(Some(blob)))) }
    }

    pub fn accept(
        &self,
        holder: Holder,
        name: &Name,
        blob: Option<&Digest>,
        at: SystemTime,
        lifetime: Duration,
    ) {
        self.accepted.insert((holder, name.clone(), blob.cloned()), at, lifetime);
    }

    pub fn refuse(&self, holder: Holder, name: &Name) {
        self.accepted.retain(|(known, repository, _)| (known, repository) != (&holder, name));
    }
}
