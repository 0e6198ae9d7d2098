//! HTTP in: listeners and their hand-over, connections, the pull API, and the admin socket.
//!
//! - [`Listeners::bind`] comes before all other work, and from then on no connection is refused.
//! - A response that cannot finish ends with FIN, after which containerd resumes. After RST it would not.
//! - A process that stops making progress gives up its sockets, so that the runtime falls back.

mod accept;
mod admin;
mod body;
mod connection;
mod content;
mod failure;
mod handover;
mod hold;
mod inspect;
mod listener;
mod listeners;
mod login;
mod offers;
mod peer;
mod peer_uploads;
mod probe;
mod pull;
mod run_dir;
mod server;
mod socket;
mod state;
mod tls;
mod watchdog;

pub use listener::Role;
pub use listeners::{BindError, Listeners};
pub use probe::probe;
pub use server::serve;
pub use state::{PodSettings, Settings};
