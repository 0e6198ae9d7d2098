//! Who may read what. There is no I/O and no clock here: [`decide`] is given all that it weighs.
//!
//! The rules are the same for a lone node and for one with peers or a bucket. Those only supply more records.

mod decide;
mod inputs;
mod record;
mod relay;
mod verifiers;

pub use decide::{Decision, decide, deletions, is_overtaken, needs_relayed};
pub use inputs::{Caller, Health, Login, Role, Settings, Silence};
pub use record::{Record, RecordKey, Status, Visibility, optional_time};
pub use relay::{is_admissible, may_relay};
pub use verifiers::{LOGIN_LASTS, RENEW_LOGIN_AFTER, Verifier, Verifiers};
