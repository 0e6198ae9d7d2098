//! The leases that keep an image's snapshots from containerd's garbage collector until the image refers to them.

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tracing::{debug, info};

use super::client::{Containerd, Error};
use crate::unpack::watch::TAKEOVER_GRACE;

/// After this, containerd removes a lease that no agent has removed.
const LIFETIME: Duration = Duration::from_secs(3 * 60 * 60);
const OUR_LABEL: &str = "nearpull/unpack";

/// The leases that this process is using.
#[derive(Default)]
pub struct Leases(Arc<Mutex<HashSet<String>>>);

/// If it is dropped rather than deleted, the next sweep deletes it.
pub struct Lease {
    pub id: String,
    lifetime: Duration,
    containerd: Containerd,
    in_use: Arc<Mutex<HashSet<String>>>,
}

impl Leases {
    /// Picks a name. The lease exists in containerd only after [`Lease::create`].
    pub fn reserve(&self, containerd: &Containerd) -> Lease {
        self.reserve_for(containerd, LIFETIME)
    }

    pub fn reserve_for(&self, containerd: &Containerd, lifetime: Duration) -> Lease {
        let id = format!("nearpull-{:016x}", fastrand::u64(..));
        self.0.lock().insert(id.clone());
        Lease { id, lifetime, containerd: containerd.clone(), in_use: self.0.clone() }
    }

    /// Deletes what an earlier agent left, and what this one could not delete at the time.
    pub async fn sweep(&self, containerd: &Containerd) -> Result<(), Error> {
        let in_use = self.0.lock().clone();
        let mut left = containerd.leases_labelled(OUR_LABEL).await?;
        left.retain(|id| !in_use.contains(id) && !self.0.lock().contains(id));
        if !left.is_empty() {
            tokio::time::sleep(TAKEOVER_GRACE).await;
        }
        for id in left {
            containerd.delete_lease(&id).await?;
            info!(lease = id, "removed what an interrupted unpacking left behind");
        }
        Ok(())
    }
}

impl Lease {
    pub async fn create(&self) -> Result<(), Error> {
        let expiry = humantime::format_rfc3339_seconds(SystemTime::now() + self.lifetime).to_string();
        let labels = [("containerd.io/gc.expire".into(), expiry), (OUR_LABEL.into(), "true".into())];
        self.containerd.create_lease(&self.id, labels.into()).await
    }

    /// Says whether the snapshot exists. If so, it and its parents stay for as long as this lease does.
    pub async fn keep(&self, snapshot: &impl ToString) -> Result<bool, Error> {
        let snapshot = snapshot.to_string();
        self.containerd.add_to_lease(&self.id, &snapshot).await?;
        self.containerd.has_snapshot(&snapshot).await
    }

    /// Makes an empty snapshot for use as a staging directory, and returns its path on the node. It lies on the
    /// snapshots' mount, so that a layer can be renamed into place, and it goes when the lease does.
    pub async fn create_staging(&self) -> Result<PathBuf, Error> {
        Ok(self.containerd.prepare(&self.id, &self.staging_key(), None).await?.upper)
    }

    pub fn staging_key(&self) -> String {
        format!("{}-staging", self.id)
    }

    pub async fn delete(self) {
        if let Err(error) = self.containerd.delete_lease(&self.id).await {
            debug!(lease = self.id, %error, "left a lease to the next sweep");
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.in_use.lock().remove(&self.id);
    }
}
