//! Unpacks an image's layers side by side as they arrive, and commits them as containerd's own overlayfs snapshots.
//! containerd then finds every layer present, and neither downloads nor unpacks any.
//!
//! [`run`] does this for each pull that the daemon holds. [`Snapshots`] does it for an image that the
//! runtime has yet to pull.
//!
//! - containerd trusts a snapshot by its name. So a layer is committed only once its diffID has been computed from
//!   the extracted bytes, and only onto the chain that its name stands for.
//! - All that is made here, staging folders included, belongs to a containerd lease that expires. containerd's
//!   garbage collector therefore cleans up after any crash, even if the agent never runs again.
//! - Every failure ends the same way: the pull is released, and containerd goes on from the committed layers.

mod chain_locks;
mod containerd;
mod image;
mod lease;
mod prefetch;
mod pull;
mod setup;
mod slots;
mod tally;
mod turns;
mod unpacker;
mod watch;

use std::path::PathBuf;

use nearpull_store::Amount;
pub use prefetch::Snapshots;
pub use turns::Rank;
pub use unpacker::Unpacker;
pub use watch::run;

#[derive(Clone, Debug)]
pub struct Settings {
    /// containerd's socket, as this process finds it.
    pub socket: PathBuf,
    /// For all layers together. By default it follows from the number of cores.
    pub threads: Option<usize>,
    /// Unpacking stops before it leaves the snapshots' disk with less than this.
    pub min_free: Amount,
    /// Whether each layer is synced to disk before it is committed. By default, if containerd would do so.
    pub sync: Option<bool>,
}
