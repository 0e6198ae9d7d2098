//! Those who repeat a registry's answers while it gives none: the peers, and a bucket.

use futures_util::future::BoxFuture;
use nearpull_oci::{Digest, ImageRef, Name};
use nearpull_policy::{Record, RecordKey, Verifiers};

/// A source only hands over records. What they allow is the policy's decision.
pub trait RecordSource: Send + Sync {
    /// Whether it is trusted to say what a tag resolved to.
    fn resolves_tags(&self) -> bool;

    /// What it has on `key` and on the repository. It keeps a deadline of its own, and a failure is no records.
    fn records<'a>(&'a self, name: &'a Name, key: &'a RecordKey) -> BoxFuture<'a, Vec<Record>>;

    /// Whether private images are shared with it. Only then are verifiers.
    fn shares_private(&self) -> bool;

    /// The lists for the repository, of whoever has records on `key`.
    fn verifiers<'a>(&'a self, name: &'a Name, key: &'a RecordKey) -> BoxFuture<'a, Vec<Verifiers>>;

    fn add_verifiers<'a>(&'a self, _name: &'a Name, _own: &'a Verifiers) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// The registry has just told this node no. It must not block.
    fn note_denial(&self, _denial: &Record) {}

    /// Deletes its copies of `image`. For a tag, `digests` are what it is known to have resolved to.
    fn remove<'a>(&'a self, image: &'a ImageRef, digests: &'a [Digest]) -> BoxFuture<'a, Removal>;
}

/// What removing an image came to, in one place or in several.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Removal {
    /// How many places had it.
    pub copies: usize,
    pub freed: u64,
    /// What its name resolved to there.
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
        self.digests.sort_unstable();
        self.digests.dedup();
    }
}
