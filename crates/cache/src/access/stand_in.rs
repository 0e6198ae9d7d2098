//! Those who may repeat a registry's answers while it gives none: the peers, and a bucket.

use futures_util::future::BoxFuture;
use nearpull_oci::{Digest, ImageRef, Name, Repositories};
use nearpull_store::{Statement, Topic};

/// A stand-in only repeats statements. What they allow is decided in [`super::last_known`].
pub trait StandIn: Send + Sync {
    /// Whether it is trusted to say what a tag meant.
    fn decides_tags(&self) -> bool;

    /// What it has on `topic` and on [`Topic::Repository`]. It keeps a deadline of its own, and a failure is no
    /// statements.
    fn ask<'a>(&'a self, name: &'a Name, topic: &'a Topic) -> BoxFuture<'a, Vec<Statement>>;

    /// The registry has just told this node no. It must not block.
    fn note_denial(&self, _denial: &Statement) {}

    /// Deletes its copies of `image`. For a tag, `digests` are what it is known to have meant.
    fn remove<'a>(&'a self, image: &'a ImageRef, digests: &'a [Digest]) -> BoxFuture<'a, Removal>;
}

/// What removing an image came to, in one place or in several.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Removal {
    /// How many places had it.
    pub copies: usize,
    pub freed: u64,
    /// What its name meant there.
    pub digests: Vec<Digest>,
    /// The places that may still have it, each with the cause.
    pub problems: Vec<String>,
}

impl Removal {
    pub fn add(&mut self, other: Self) {
        self.copies = self.copies.saturating_add(other.copies);
        self.freed = self.freed.saturating_add(other.freed);
        self.problems.extend(other.problems);
        self.digests.extend(other.digests);
        self.digests.sort();
        self.digests.dedup();
    }
}

/// The images that are served after their registry has deleted them.
#[derive(Debug, Clone, Default)]
pub struct Keep {
    pub images: Repositories,
    /// Whether that includes private ones, for the node's own runtime.
    pub private: bool,
}
