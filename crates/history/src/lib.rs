//! What has happened on this node: the pull history, the agent's reports, and the metrics.
//!
//! The server reports each event with a call that waits for nothing. No answer to a client depends on this crate.

mod history;
mod labels;
mod log_limiter;
mod page;
mod prefetch;
mod pulls;
mod requests;
mod unpacking;

pub use history::History;
pub use log_limiter::LogLimiter;
pub use page::{CONTENT_TYPE, Process, page};
pub use pulls::{Client, Entry, RequestKind};
pub use requests::Refusal;
