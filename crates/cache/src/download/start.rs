//! What a download starts from.

use std::sync::Arc;

use nearpull_upstream::Tuning;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit},
    time::Instant,
};

use crate::{budget::Budget, fetch::Demand, query::Query};

/// A place among the downloads and pass-through streams that may run at once.
pub struct Permit {
    pub(super) permit: Option<OwnedSemaphorePermit>,
    pub(super) returned: Arc<Notify>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        drop(self.permit.take());
        self.returned.notify_waiters();
    }
}

/// What a download starts with.
pub struct Start {
    pub query: Query,
    pub demand: Demand,
    /// The size that a manifest gives.
    pub claimed_size: Option<u64>,
    pub tuning: Tuning,
    /// The client's. Without one, the budget begins with the first request.
    pub budget: Option<Budget>,
    /// When the starter began to look for the blob, in vain.
    pub looked: Instant,
    pub permit: Permit,
}
