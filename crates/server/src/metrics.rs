//! What the server counts for Prometheus. Labels are bounded, and hold no repository's name.

mod page;
mod pulls;

use std::time::{Duration, SystemTime};

use http::StatusCode;
use nearpull_cache::Outcome;
pub use page::page;
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};
pub use pulls::PullMetrics;

const ANSWER_BUCKETS: [f64; 12] = [0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0];

type Labels = Vec<(&'static str, String)>;

/// Why nearpull itself turned a client away.
#[derive(Clone, Copy)]
pub enum Refusal {
    Connections,
    Descriptors,
    Overload,
    Source,
    Bypass,
    SteppedAside,
}

const REFUSALS: [&str; 6] = ["connections", "descriptors", "overload", "source", "bypass", "stepped_aside"];

/// What only the server sees. All else is read from its owner at each scrape.
pub struct Metrics {
    /// In seconds since the Unix epoch.
    pub started: u64,
    first_byte: Family<Labels, Histogram>,
    /// Its members, for misses and for hits.
    answers: [Histogram; 2],
    errors: Family<Labels, Counter>,
    refusals: [Counter; REFUSALS.len()],
}

impl Metrics {
    pub fn new() -> Self {
        let first_byte = Family::<Labels, Histogram>::new_with_constructor(|| Histogram::new(ANSWER_BUCKETS));
        let answers =
            ["miss", "hit"].map(|cache| first_byte.get_or_create(&labels([("cache", cache)])).clone());
        let errors = Family::<Labels, Counter>::default();
        // A series must be there at zero for its first rise to show.
        for code in ["429", "502", "503", "504"] {
            errors.get_or_create(&labels([("code", code)])).inc_by(0);
        }
        Self {
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            first_byte,
            answers,
            errors,
            refusals: Default::default(),
        }
    }

    pub fn note_answer(&self, outcome: Outcome, after: Duration) {
        self.answers[usize::from(outcome.is_hit())].observe(after.as_secs_f64());
    }

    pub fn note_error(&self, status: StatusCode) {
        self.errors.get_or_create(&vec![("code", status.as_str().to_owned())]).inc();
    }

    pub fn note_refusal(&self, reason: Refusal) {
        self.refusals[reason as usize].inc();
    }
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}
