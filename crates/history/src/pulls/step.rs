//! A step of a pull: all of its requests for one object.

use std::sync::Arc;

use nearpull_cache::{Outcome, TransferReport};
use nearpull_oci::{Digest, Manifest, Reference};
use tokio::time::Instant;

/// What a request asks for.
#[derive(Clone, Copy)]
pub enum RequestKind<'a> {
    Manifest {
        reference: &'a Reference,
        with_body: bool,
    },
    Blob {
        digest: &'a Digest,
        is_whole: bool,
    },
    /// The agent reads a layer for a held pull.
    LayerToUnpack(&'a Digest),
    /// The pull of the image with this config is held while the agent unpacks.
    Unpacking(&'a Digest),
}

#[derive(Clone, PartialEq, Eq)]
pub enum Object {
    Manifest(Reference),
    Blob(Digest),
    LayerToUnpack(Digest),
    Unpacking,
}

/// What came of one request.
#[derive(Default)]
pub struct Exchange {
    pub answered: Option<(Instant, Outcome)>,
    /// Of the whole object, where that is known.
    pub size: Option<u64>,
    pub bytes: u64,
    /// For a manifest.
    pub digest: Option<Digest>,
    pub manifest: Option<Arc<Manifest>>,
    pub failure: Option<Failure>,
}

#[derive(Clone)]
pub struct Failure {
    pub message: String,
    /// The client may come back with a credential.
    pub is_challenge: bool,
}

#[derive(Clone)]
pub struct Step {
    pub object: Object,
    pub asked: Instant,
    pub answered: Option<(Instant, Outcome)>,
    pub ended: Instant,
    pub requests_running: u32,
    pub bytes: u64,
    /// It began with a range, as a lazy snapshotter's reads do, so it need not come to the whole blob.
    pub is_partial: bool,
    pub is_complete: bool,
    /// Of the latest request.
    pub failure: Option<Failure>,
    pub transfer: Option<TransferReport>,
}

impl RequestKind<'_> {
    fn object(self) -> Object {
        match self {
            Self::Manifest { reference, .. } => Object::Manifest(reference.clone()),
            Self::Blob { digest, .. } => Object::Blob(digest.clone()),
            Self::LayerToUnpack(digest) => Object::LayerToUnpack(digest.clone()),
            Self::Unpacking(_) => Object::Unpacking,
        }
    }

    pub fn is_for(self, object: &Object) -> bool {
        match (self, object) {
            (Self::Manifest { reference, .. }, Object::Manifest(known)) => reference == known,
            (Self::Blob { digest, .. }, Object::Blob(known))
            | (Self::LayerToUnpack(digest), Object::LayerToUnpack(known)) => digest == known,
            (Self::Unpacking(_), Object::Unpacking) => true,
            _ => false,
        }
    }
}

impl Step {
    pub fn new(ask: RequestKind<'_>, now: Instant) -> Self {
        Self {
            object: ask.object(),
            asked: now,
            answered: None,
            ended: now,
            requests_running: 0,
            bytes: 0,
            is_partial: matches!(ask, RequestKind::Blob { is_whole: false, .. }),
            is_complete: false,
            failure: None,
            transfer: None,
        }
    }

    pub fn add(&mut self, exchange: &mut Exchange) {
        self.answered = self.answered.or(exchange.answered);
        self.failure = exchange.failure.take();
        self.bytes += exchange.bytes;
        let is_all = self.is_partial || self.bytes >= exchange.size.unwrap_or(0);
        self.is_complete = exchange.answered.is_some() && is_all;
    }

    pub fn blob(&self) -> Option<&Digest> {
        if let Object::Blob(digest) | Object::LayerToUnpack(digest) = &self.object {
            Some(digest)
        } else {
            None
        }
    }
}
