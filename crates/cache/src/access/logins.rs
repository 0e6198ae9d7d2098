//! The identities that registries have accepted. They are held in memory only.

use std::time::{Duration, SystemTime};

use nearpull_oci::{Digest, Name};
use nearpull_policy::Login;
use nearpull_upstream::{Credential, ExpiringMap, Identity};

const REMEMBERED: usize = 4096;
const READERS_LAST: Duration = Duration::from_secs(365 * 24 * 3600);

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
    /// Those that have read a kept private repository, long after that has ceased to open anything.
    readers: ExpiringMap<(Holder, Name), ()>,
}

impl Logins {
    pub fn new() -> Self {
        Self { accepted: ExpiringMap::new(REMEMBERED), readers: ExpiringMap::new(REMEMBERED) }
    }

    /// How `holder` stands with the repository, or with one `blob` of it.
    pub fn get(&self, holder: Holder, name: &Name, blob: Option<&Digest>) -> Login {
        let accepted =
            |blob: Option<&Digest>| self.accepted.get(&(holder.clone(), name.clone(), blob.cloned()));
        let for_repository = accepted(None);
        Login {
            accepted: for_repository.max(blob.and_then(|blob| accepted(Some(blob)))),
            has_read: for_repository.is_some() || self.readers.contains(&(holder, name.clone())),
        }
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

    pub fn note_reader(&self, holder: Holder, name: &Name) {
        self.readers.insert((holder, name.clone()), (), READERS_LAST);
    }

    pub fn refuse(&self, holder: Holder, name: &Name) {
        self.accepted.retain(|(known, repository, _)| (known, repository) != (&holder, name));
        self.readers.remove(&(holder, name.clone()));
    }
}
