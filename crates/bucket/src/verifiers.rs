//! The verifiers of a repository's logins: one object, to which every node adds.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use nearpull_oci::Name;
use nearpull_policy::Verifiers;

use crate::{Bucket, Error, Problem, layout::Key};

const LARGEST: usize = 64 << 10;
/// Not every store has conditional writes. So a node looks again after this, in case another has written over it.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(300);
const MOST_WRITES: u32 = 3;

impl Bucket {
    /// Within the time that a pull may wait.
    pub async fn verifiers(self: &Arc<Self>, name: &Name) -> Result<Verifiers, Error> {
        let (bucket, key) = (self.clone(), Key::Verifiers(name.clone()));
        self.in_time(async move { bucket.stored_verifiers(&key).await }).await
    }

    pub async fn add_verifiers(&self, name: &Name, own: &Verifiers) -> Result<(), Error> {
        let key = Key::Verifiers(name.clone());
        for write in 1..=MOST_WRITES {
            let stored = self.stored_verifiers(&key).await?;
            let mut merged = stored.clone();
            merged.merge(own, SystemTime::now());
            if stored.covers(&merged) {
                break;
            }
            let json = serde_json::to_vec(&merged).map_err(|error| Error::new(Problem::Local, error))?;
            self.put(&key, json.into(), "application/json").await?;
            tokio::time::sleep(LOOK_AGAIN_AFTER * write).await;
        }
        Ok(())
    }

    /// A damaged list counts as empty, and so is written again.
    async fn stored_verifiers(&self, key: &Key) -> Result<Verifiers, Error> {
        let stored = self.get(key, LARGEST).await?;
        Ok(stored.and_then(|(bytes, _)| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
    }
}
