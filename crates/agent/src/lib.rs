//! The agent, one to a node. No pull depends on it.
//!
//! Watches of the API server and its loops share one set of facts. No loop waits for another, so a silent
//! API server never delays the mirror config, and a silent proxy or registry never delays a deadline.
//!
//! | Loop | Reads | Acts on |
//! |---|---|---|
//! | `host` | the off switch, the members | the proxy, the runtime's mirror config |
//! | `pins` | the warm lists | the pins of images that have left them |
//! | `plan` | the warm lists, the pods | the [`Plan`] of the images that this node should have |
//! | `executor` | the plan | the proxy's cache, and the `runtime` |
//! | `unpack` | the pulls that the proxy holds | the layers in the store of `containerd` or of `crio` |
//! | `node_writer` | all of it | the Node's taints and condition |

mod agent;
mod arrivals;
mod containerd;
mod crio;
mod executor;
mod facts;
mod first_install;
mod heartbeat;
mod host;
mod layer_queue;
mod members;
mod node_writer;
mod pins;
mod plan;
mod pods;
mod pulls;
mod readiness;
mod runtime;
mod settings;
mod unpack;
mod unscheduled;
mod watches;

pub use agent::Agent;
pub use containerd::Unpacker;
pub use heartbeat::check;
pub use host::HostsDirectoryReplaced;
pub use plan::{Plan, Wanted};
pub use settings::{OwnNode, Policy, PrefetchSettings, Settings, UnpackSettings};
