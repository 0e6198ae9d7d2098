//! Whole image pulls, counted as each ends.

use std::sync::atomic::AtomicU64;

use nearpull_admin::{Phase, PullRecord, PullResult};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use crate::labels::{Labels, labels};

const BUCKETS: [f64; 14] =
    [0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0];

pub struct PullMetrics {
    seconds: Histogram,
    results: Family<Labels, Counter>,
    phases: Family<Labels, Counter<f64, AtomicU64>>,
}

impl Default for PullMetrics {
    /// A series must be there at zero for its first rise to show.
    fn default() -> Self {
        use PullResult::{Bypassed, Checked, Complete, Failed, Interrupted, Unconfirmed};
        let metrics =
            Self { seconds: Histogram::new(BUCKETS), results: Family::default(), phases: Family::default() };
        [Complete, Checked, Failed, Interrupted, Unconfirmed, Bypassed]
            .into_iter()
            .for_each(|result| metrics.count(result, 0));
        Phase::ALL.into_iter().for_each(|phase| metrics.spend(phase, 0.0));
        metrics
    }
}

impl PullMetrics {
    pub fn note(&self, record: &PullRecord) {
        self.count(record.result, 1);
        if record.result == PullResult::Complete {
            self.seconds.observe(record.seconds);
            record.time.iter().for_each(|(phase, seconds)| self.spend(*phase, *seconds));
        }
    }

    fn count(&self, result: PullResult, pulls: u64) {
        self.results.get_or_create(&labels([("result", result.as_str())])).inc_by(pulls);
    }

    fn spend(&self, phase: Phase, seconds: f64) {
        self.phases.get_or_create(&labels([("phase", phase.as_str())])).inc_by(seconds);
    }

    pub fn register(&self, page: &mut Registry) {
        page.register("pull_seconds", "How long complete image pulls took", self.seconds.clone());
        page.register("pulls", "Image pulls, by how they ended", self.results.clone());
        page.register("pull_phase_seconds", "Where the time of complete pulls went", self.phases.clone());
    }
}
