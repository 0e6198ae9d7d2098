//! What a download starts from.

use std::sync::Arc;

use nearpull_store::Room;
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

/// What is to become of a blob's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Nobody reads them now, so they are of no use unless the disk takes them.
    Store(Room),
    /// With no room, or if the disk cannot take them, they pass through a window.
    Read(Option<Room>),
}

impl Purpose {
    pub fn room(self) -> Option<Room> {
        match self {
            Self::Store(room) => Some(room),
            Self::Read(room) => room,
        }
    }
}

/// What a download starts with.
pub struct Start {
    pub query: Query,
    pub purpose: Purpose,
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
