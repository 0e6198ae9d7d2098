//! Unpacking an image's layers side by side as they arrive, for whichever runtime. A back end says where layers are
//! extracted and how they enter its runtime's store.
//!
//! - A runtime trusts a layer by its name. So one is committed only once its diffID has been computed from the extracted
//!   bytes, and only onto the chain that its name stands for.
//! - Every failure ends the same way: the pull is released, and the runtime goes on from the committed layers.

mod chain_locks;
mod extract;
mod held;
mod image;
mod layers;
mod offers;
mod shared;
mod staged;
mod stats;
mod target;
mod unsupported;
pub mod watch;

pub use chain_locks::ChainLocks;
pub use extract::of_layer;
pub use held::{Held, longest_hold};
pub use image::{Image, Layer};
pub use layers::{Ahead, Purpose, Unpacking};
pub use shared::Shared;
pub use staged::{StagedImage, StagedLayer};
pub use stats::Stats;
pub use target::{Blobs, Site, Target, free_space, room_to_leave};
pub use unsupported::{TURN_OFF, Unsupported, is_in_user_namespace, unsupported};
