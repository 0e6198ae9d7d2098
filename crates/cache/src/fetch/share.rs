//! One transfer's share of the node's cap on downloads.

use std::sync::Arc;

use futures_util::StreamExt;
use parking_lot::Mutex;

use crate::{
    SourceKind,
    bandwidth::{Bandwidth, Precedence},
    sources::Opened,
};

#[derive(Clone)]
pub struct Share {
    bandwidth: Option<Arc<Bandwidth>>,
    precedence: Arc<Mutex<Precedence>>,
}

impl Share {
    pub fn new(bandwidth: Option<Arc<Bandwidth>>, precedence: Precedence) -> Self {
        Self { bandwidth, precedence: Arc::new(precedence.into()) }
    }

    /// It holds for the answers that are open, too.
    pub fn set_precedence(&self, precedence: Precedence) {
        *self.precedence.lock() = precedence;
    }

    pub fn is_capped(&self) -> bool {
        self.bandwidth.as_ref().is_some_and(|it| it.is_reached())
    }

    /// Peers are inside the site. A manifest is small, and has a deadline.
    pub fn limit(&self, kind: SourceKind, opened: Opened) -> Opened {
        let is_exempt = kind == SourceKind::Peer || opened.grant.query().is_manifest();
        let Some(bandwidth) = self.bandwidth.clone().filter(|_| !is_exempt) else { return opened };
        let precedence = self.precedence.clone();
        Opened { body: bandwidth.pace(opened.body, move || *precedence.lock()).boxed(), ..opened }
    }
}
