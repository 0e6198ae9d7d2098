//! One registry download per cluster, with no control plane.
//!
//! Each digest has a coordinator, chosen by [`placement`], which stores nothing and only answers "where do I
//! get this?". The first node to ask is sent to the registry and later ones to earlier ones, a few to each, so
//! a tree forms ([`Tree`]).
//!
//! - A node's place in line for an object is a ticket that never changes, and it serves an unfinished download
//!   only to later tickets. So no nodes wait on each other, however much their coordinators disagree.
//! - The members are the nodes that may coordinate. In a large cluster they are a sample on which all nodes agree,
//!   and any node, member or not, can be a source.
//! - Reachability is probed in the background. A pull waits only for a peer that answers probes.
//! - Every doubt ends at the registry.

mod download;
mod member_list;
mod peers;
pub mod placement;
mod survey;
mod tree;
pub mod wire;

pub use download::PeerDownload;
pub use member_list::{Member, MemberState};
pub use peers::all_nodes::{AllNodes, NonMembers};
pub use peers::{Peers, Settings, Status};
pub use tree::{FANOUT, Tree};
