//! The metrics of single requests.

use std::time::Duration;

use http::StatusCode;
use nearpull_cache::Outcome;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use crate::labels::{Labels, labels};

const ANSWER_BUCKETS: [f64; 12] = [0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0];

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

pub struct RequestMetrics {
    first_byte: Family<Labels, Histogram>,
    /// Its members, for misses and for hits.
    answers: [Histogram; 2],
    errors: Family<Labels, Counter>,
    refusals: Family<Labels, Counter>,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        let first_byte = Family::<Labels, Histogram>::new_with_constructor(|| Histogram::new(ANSWER_BUCKETS));
        let answers =
            ["miss", "hit"].map(|cache| first_byte.get_or_create(&labels([("cache", cache)])).clone());
        let errors = Family::<Labels, Counter>::default();
        // A series must be there at zero for its first rise to show.
        for code in ["429", "502", "503", "504"] {
            errors.get_or_create(&labels([("code", code)])).inc_by(0);
        }
        let refusals = Family::<Labels, Counter>::default();
        for reason in REFUSALS {
            refusals.get_or_create(&labels([("reason", reason)])).inc_by(0);
        }
        Self { first_byte, answers, errors, refusals }
    }
}

impl RequestMetrics {
    pub fn note_answer(&self, outcome: Outcome, after: Duration) {
        self.answers[usize::from(outcome.is_hit())].observe(after.as_secs_f64());
    }

    pub fn note_error(&self, status: StatusCode) {
        self.errors.get_or_create(&vec![("code", status.as_str().to_owned())]).inc();
    }

    pub fn note_refusal(&self, reason: Refusal) {
        self.refusals.get_or_create(&labels([("reason", REFUSALS[reason as usize])])).inc();
    }

    pub(crate) fn register(&self, page: &mut Registry) {
        page.register(
            "first_byte_seconds",
            "Time from a request to the start of its answer",
            self.first_byte.clone(),
        );
        page.register("errors", "Pull requests answered with an error, by status", self.errors.clone());
        page.register("refusals", "Clients that nearpull itself turned away", self.refusals.clone());
    }
}
