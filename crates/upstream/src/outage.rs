use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::{Error, Url, connect::Connector};

const MOST: usize = 16;
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();
/// Probing ends when nobody has asked for this long.
const FORGET_AFTER: Duration = Duration::from_secs(120);

/// The origins that cannot be connected to. Requests for them fail at once, so that the runtime, which may
/// have another way there, does not wait out a connection attempt for each layer.
#[derive(Default)]
pub struct Outages(Mutex<HashMap<String, (Error, Instant)>>);

impl Outages {
    pub fn check(&self, url: &Url) -> Result<(), Error> {
        let mut outages = self.0.lock();
        if outages.is_empty() {
            return Ok(());
        }
        let Some((error, asked)) = outages.get_mut(&url.to_string()) else { return Ok(()) };
        *asked = Instant::now();
        Err(error.clone())
    }

    pub fn begin(self: &Arc<Self>, connector: &Arc<Connector>, url: &Url, error: &Error) {
        let mut outages = self.0.lock();
        if outages.len() < MOST && outages.insert(url.to_string(), (error.clone(), Instant::now())).is_none()
        {
            warn!(%error, "refusing misses at once until a connection succeeds");
            tokio::spawn(probe(Arc::downgrade(self), connector.clone(), url.clone()));
        }
    }
}

async fn probe(outages: Weak<Outages>, connector: Arc<Connector>, url: Url) {
    let origin = url.to_string();
    for pause in PAUSES.build() {
        sleep(pause).await;
        let is_back = connector.clone().connect(url.clone()).await.is_ok();
        let Some(outages) = outages.upgrade() else { return };
        let mut outages = outages.0.lock();
        if is_back {
            info!(%url, "reachable again");
        }
        if is_back || outages.get(&origin).is_none_or(|(_, asked)| asked.elapsed() > FORGET_AFTER) {
            outages.remove(&origin);
            return;
        }
    }
}
