//! Totals of pulls. They hold no names, and those of several processes or nodes can be added up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::BySource;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const WEEK: u64 = 7 * DAY;
/// Up to each age, the length of a timeline's intervals.
const INTERVALS: [(u64, u64); 3] = [(HOUR, 300), (DAY, HOUR), (WEEK, 6 * HOUR)];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullTotals {
    /// How long the complete pulls took, and so how many there were.
    pub times: PullTimes,
    pub checked: u64,
    pub failed: u64,
    pub interrupted: u64,
    pub unconfirmed: u64,
    pub bypassed: u64,
    /// Bytes sent to clients.
    pub served: u64,
    /// Bytes downloaded for any reason, prefetch and warming included. `cache` is always zero.
    pub downloaded: BySource,
}

impl PullTotals {
    pub fn add(&mut self, other: &Self) {
        self.times.add(&other.times);
        self.checked = self.checked.saturating_add(other.checked);
        self.failed = self.failed.saturating_add(other.failed);
        self.interrupted = self.interrupted.saturating_add(other.interrupted);
        self.unconfirmed = self.unconfirmed.saturating_add(other.unconfirmed);
        self.bypassed = self.bypassed.saturating_add(other.bypassed);
        self.served = self.served.saturating_add(other.served);
        self.downloaded.add(&other.downloaded);
    }

    /// The share of the bytes served that were not downloaded from a registry, from 0 to 1.
    pub fn share_not_from_registry(&self) -> Option<f64> {
        let saved = self.served.saturating_sub(self.downloaded.registry);
        (self.served > 0).then(|| saved as f64 / self.served as f64)
    }

    /// What was downloaded, and as `cache` what was served beyond that.
    pub fn by_source(&self) -> BySource {
        BySource { cache: self.served.saturating_sub(self.downloaded.total()), ..self.downloaded }
    }
}

/// How many pulls took each time, in milliseconds rounded to two digits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullTimes(BTreeMap<u64, u64>);

impl PullTimes {
    pub fn observe(&mut self, seconds: f64) {
        let milliseconds = ((seconds * 1000.0) as u64).clamp(10, 1000 * DAY);
        let unit = 10_u64.pow(milliseconds.ilog10() - 1).max(10);
        *self.0.entry((milliseconds + unit / 2) / unit * unit).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        for (time, count) in &other.0 {
            let sum = self.0.entry(*time).or_default();
            *sum = sum.saturating_add(*count);
        }
    }

    pub fn count(&self) -> u64 {
        self.0.values().fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// The seconds within which that share of the pulls ended.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let mut left = (self.count() as f64 * share).ceil() as u64;
        let (time, _) = self.0.iter().find(|(_, count)| {
            left = left.saturating_sub(**count);
            left == 0
        })?;
        Some(*time as f64 / 1000.0)
    }
}

/// Totals by the time at which their interval began. Older intervals are longer, so there are fewer than 70.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullTimeline(BTreeMap<u64, PullTotals>);

impl PullTimeline {
    /// The totals to which what happens at `now` is added.
    pub fn at(&mut self, now: u64) -> &mut PullTotals {
        self.0.entry(interval(now, now)).or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `other`, and joins the intervals that have grown old by `now`.
    pub fn add(&mut self, other: &Self, now: u64) {
        for (start, totals) in std::mem::take(&mut self.0).iter().chain(&other.0) {
            self.0.entry(interval(*start, now)).or_default().add(totals);
        }
    }

    pub fn periods(&self, now: u64) -> PullPeriods {
        let [hour, day, week, all] = [HOUR, DAY, WEEK, now].map(|length| {
            let mut sum = PullTotals::default();
            self.0.range(now.saturating_sub(length)..).for_each(|(_, totals)| sum.add(totals));
            sum
        });
        PullPeriods { hour, day, week, all }
    }
}

/// The start of the interval that holds `time`. All that is older than a week shares one.
fn interval(time: u64, now: u64) -> u64 {
    let length = INTERVALS.into_iter().find(|(age, _)| now.saturating_sub(time) <= *age);
    length.map_or(0, |(_, length)| time - time % length)
}

/// The part of [`Status`](crate::Status) that outlives the process: the last hour, day and week, and all time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullPeriods {
    pub hour: PullTotals,
    pub day: PullTotals,
    pub week: PullTotals,
    pub all: PullTotals,
}

impl PullPeriods {
    pub fn add(&mut self, other: &Self) {
        self.hour.add(&other.hour);
        self.day.add(&other.day);
        self.week.add(&other.week);
        self.all.add(&other.all);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_times_of_two_nodes_add_up_to_the_quantiles_of_both() {
        let [mut fast, mut slow] = [PullTimes::default(), PullTimes::default()];
        (1..=90).for_each(|tenths| fast.observe(f64::from(tenths) / 10.0));
        (1..=10).for_each(|minutes| slow.observe(f64::from(minutes) * 61.0));
        fast.add(&slow);
        assert_eq!([0.5, 0.95, 1.0].map(|share| fast.quantile(share)), [5.0, 310.0, 610.0].map(Some));
        assert_eq!((fast.count(), PullTimes::default().quantile(0.5)), (100, None));
    }

    #[test]
    fn a_month_of_pulls_stays_small_and_loses_nothing() {
        let (mut timeline, start) = (PullTimeline::default(), 1_700_000_000);
        let minutes = 30 * 24 * 60;
        for now in (0..minutes).step_by(5).map(|minute| start + 60 * minute) {
            let mut latest = PullTimeline::default();
            latest.at(now).served = 5;
            timeline.add(&latest, now);
            assert!(timeline.0.len() < 70);
        }
        let PullPeriods { hour, day, week, all } = timeline.periods(start + 60 * minutes);
        assert!((55..=60).contains(&hour.served), "{hour:?}");
        assert!((23 * 60..=24 * 60).contains(&day.served), "{day:?}");
        assert!((162 * 60..=168 * 60).contains(&week.served), "{week:?}");
        assert_eq!(all.served, minutes);
    }

    #[test]
    fn bytes_from_a_peer_did_not_come_from_a_registry() {
        let downloaded = BySource { peer: 72, registry: 28, ..Default::default() };
        let totals = PullTotals { served: 100, downloaded, ..Default::default() };
        assert_eq!(totals.share_not_from_registry(), Some(0.72));
        assert_eq!(PullTotals { served: 10, ..totals }.share_not_from_registry(), Some(0.0));
    }
}
