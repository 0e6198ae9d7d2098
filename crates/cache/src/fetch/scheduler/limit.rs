//! How many connections to one host are worth having.
//!
//! The rate of one connection is first measured with no extra ones: the baseline. If it holds up when more are added,
//! each connection is capped and more will help. If it falls, they share a link, and the number that is useful is the
//! total rate divided by the baseline's. A host that refuses a connection sets a ceiling besides.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use super::meter::Sample;

/// Rates within this factor of each other are taken to be the same.
const TOLERANCE: f64 = 0.85;
/// Extra connections must raise the total rate by this factor to be kept.
const LEAST_GAIN: f64 = 1.25;
/// What a connection has in flight when it is cancelled, and how much of the link's time a trial may lose so.
const TRIAL_BYTES: f64 = 65_536.0;
const TRIAL_SECONDS: f64 = 0.1;
const BYTES_PER_TRIAL_CONNECTION: u64 = 6 << 20;
/// After a trial that gained nothing, how much transfer time passes before the next.
const TRIAL_PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(8))
    .with_max_delay(Duration::from_secs(120))
    .without_max_times();
/// How long a refusal sets a ceiling for. It is longer each time that the host refuses again.
const CEILING_LIFETIMES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(60))
    .with_max_delay(Duration::from_secs(3600))
    .without_max_times();
/// The same for a sign that may have had another cause, such as a slow answer.
const DOUBTFUL_CEILING: Duration = Duration::from_secs(5);
/// A ceiling leaves this many of the connections that the host accepts to the clients. containerd uses three.
const LEFT_TO_CLIENTS: usize = 3;

#[derive(Debug, Clone, Copy)]
enum Phase {
    /// No extra connections, until there is a baseline.
    Measuring,
    /// Extra connections have yet to show a gain.
    Trial { baseline: Sample },
    /// They have. Once the link `has_filled`, more are added slowly.
    Gaining { baseline: Sample, has_filled: bool },
    /// They gained nothing, with the link full at this total rate.
    NoGain { full_rate: f64, pause: Duration },
}

#[derive(Debug)]
pub struct Limit {
    phase: Phase,
    connections: usize,
    /// The most that have run without slowing each other down.
    sustained: usize,
    previous: Option<Sample>,
    trial_pauses: ExponentialBackoff,
    ceiling: Option<(usize, Instant)>,
    ceiling_lifetimes: ExponentialBackoff,
}

impl Limit {
    pub fn new() -> Self {
        Self {
            phase: Phase::Measuring,
            connections: 1,
            sustained: 1,
            previous: None,
            trial_pauses: TRIAL_PAUSES.build(),
            ceiling: None,
            ceiling_lifetimes: CEILING_LIFETIMES.build(),
        }
    }

    /// Extra connections are opened while fewer than this are open, clients' own included.
    pub fn connections(&self, now: Instant) -> usize {
        self.connections.min(self.ceiling(now).unwrap_or(usize::MAX))
    }

    /// The same for large transfers, with `bytes_left` to fetch in all. A connection that turns out to be one too many
    /// wastes what it has in flight, so a small pull tries only a few more at a time.
    pub fn affordable(&self, bytes_left: u64, now: Instant) -> usize {
        let more = ((bytes_left / BYTES_PER_TRIAL_CONNECTION) as usize).max(self.sustained.div_ceil(3));
        self.connections(now).min(self.sustained.saturating_add(more))
    }

    pub fn ceiling(&self, now: Instant) -> Option<usize> {
        self.ceiling.filter(|(_, until)| now < *until).map(|(ceiling, _)| ceiling)
    }

    /// The rate of a connection that has the link to itself.
    pub fn lone_rate(&self) -> Option<f64> {
        match self.phase {
            Phase::Measuring => None,
            Phase::Trial { baseline } | Phase::Gaining { baseline, .. } => Some(baseline.rate),
            Phase::NoGain { full_rate, .. } => Some(full_rate),
        }
    }

    pub fn has_gained(&self) -> bool {
        matches!(self.phase, Phase::Gaining { .. })
    }

    pub fn is_link_full(&self) -> bool {
        matches!(self.phase, Phase::NoGain { .. } | Phase::Gaining { has_filled: true, .. })
    }

    pub fn shortest_sample(&self) -> Duration {
        Duration::from_millis(match self.phase {
            Phase::Measuring => 10,
            Phase::Trial { .. } | Phase::Gaining { .. } => 40,
            Phase::NoGain { .. } => 200,
        })
    }

    /// The host has refused a connection while it was serving `accepted` others.
    pub fn note_refusal(&mut self, accepted: usize, is_certain: bool, now: Instant) {
        let before = self.ceiling.filter(|(_, until)| now < *until);
        let ceiling =
            accepted.saturating_sub(LEFT_TO_CLIENTS).max(1).min(before.map_or(usize::MAX, |it| it.0));
        let until = match before.map(|(_, until)| until) {
            Some(until) if until > now + DOUBTFUL_CEILING => until,
            _ if is_certain => now + self.ceiling_lifetimes.next().unwrap_or(DOUBTFUL_CEILING),
            _ => now + DOUBTFUL_CEILING,
        };
        self.ceiling = Some((ceiling, until));
    }

    pub fn note_sample(&mut self, sample: Sample) {
        let previous = self.previous.replace(sample);
        match self.phase {
            Phase::Measuring => self.begin_trial(sample),
            Phase::NoGain { full_rate, pause } => {
                let has_room = previous.is_some_and(|it| it.total().max(sample.total()) < 0.7 * full_rate);
                match pause.checked_sub(sample.length).filter(|_| !has_room) {
                    Some(pause) => self.phase = Phase::NoGain { full_rate, pause },
                    None => self.begin_trial(sample),
                }
            }
            Phase::Trial { baseline } | Phase::Gaining { baseline, .. } => {
                self.compare(baseline, sample, previous.unwrap_or(sample));
            }
        }
    }

    fn begin_trial(&mut self, baseline: Sample) {
        self.phase = Phase::Trial { baseline };
        (self.connections, self.sustained) = (trial_size(baseline), baseline.connections.round() as usize);
    }

    fn compare(&mut self, baseline: Sample, sample: Sample, previous: Sample) {
        // What is won from the node's other connections is no gain.
        let won = (baseline.elsewhere - sample.elsewhere).max(0.0);
        let useful = (sample.total() - won) / baseline.rate;
        let is_gain = useful >= LEAST_GAIN * baseline.connections
            && sample.connections >= LEAST_GAIN * baseline.connections;
        let has_filled = self.is_link_full();
        let has_no_extras = sample.connections * TOLERANCE <= baseline.connections;
        let is_faster = |rate: f64| rate * TOLERANCE > baseline.rate;

        if (has_no_extras && is_faster(sample.rate)) || is_faster(sample.rate.min(previous.rate) / LEAST_GAIN)
        {
            // The baseline was too low, as in TCP's slow start, so what was concluded from it does not hold.
            self.begin_trial(sample);
        } else if sample.rate >= TOLERANCE * baseline.rate {
            let step = if has_filled { (sample.connections * 1.25) as usize + 1 } else { trial_size(sample) };
            self.connections = self.connections.max(step);
            self.sustained = self.sustained.max(sample.connections.round() as usize);
            if is_gain || sample.connections >= 3.0 * baseline.connections {
                self.phase = Phase::Gaining { baseline, has_filled };
            } else if !self.has_gained() && sample.connections < TOLERANCE * baseline.connections {
                self.phase = Phase::Trial { baseline: sample };
            }
        } else if self.has_gained() && previous.rate >= TOLERANCE * baseline.rate {
            // One slow sample may be a pause of this process.
        } else if is_gain
            && sample.connections < 0.75 * previous.connections
            && sample.rate * TOLERANCE < previous.rate
        {
            // Fewer connections are no faster each, so they were not in each other's way: the baseline was too high.
            self.phase =
                Phase::Gaining { baseline: Sample { rate: sample.rate, ..baseline }, has_filled: false };
            self.connections = trial_size(sample);
        } else if is_gain {
            self.phase = Phase::Gaining { baseline, has_filled: true };
            self.connections = useful.max(previous.total() / baseline.rate).round() as usize;
            self.sustained = self.connections;
        } else {
            self.phase = Phase::NoGain {
                full_rate: sample.total(),
                pause: self.trial_pauses.next().unwrap_or_default(),
            };
            (self.connections, self.previous) = (1, None);
        }
    }
}

/// At least twice the connections of `sample`, and more on a link so fast that they cost little if they fail.
fn trial_size(sample: Sample) -> usize {
    let affordable = sample.total() * TRIAL_SECONDS / TRIAL_BYTES;
    (sample.connections + affordable.max(sample.connections)).round() as usize
}
