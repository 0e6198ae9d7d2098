//! Why no pull can be unpacked at present.

use std::{fmt::Display, fs};

use nearpull_admin::{DeclineReason, Declined};

pub const TURN_OFF: &str = "turn unpacking off on this node; its pulls work without it";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unsupported {
    pub problem: String,
    pub fix: String,
}

pub fn unsupported(problem: impl Display, fix: impl Display) -> Unsupported {
    Unsupported { problem: problem.to_string(), fix: fix.to_string() }
}

impl From<Unsupported> for Declined {
    fn from(unsupported: Unsupported) -> Self {
        DeclineReason::Runtime.because(unsupported.problem)
    }
}

pub fn is_in_user_namespace() -> bool {
    fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.split_whitespace().ne(["0", "0", "4294967295"]))
}
