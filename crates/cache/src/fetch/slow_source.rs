//! Leaving a source that is slow, once a later one has shown that it is faster.
//!
//! A source is suspected by its own pace, and then a short race with the next one decides. A node runs one such trial at a
//! time and remembers its verdict. So where the registry is the slow part, the cluster still downloads a blob once.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use nearpull_oci::{Accept, ByteRange, Registry};
use nearpull_peers::wire::COMPRESSES_WELL;
use nearpull_upstream::{Attempt, ExpiringMap};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::info;

use super::share::Share;
use crate::{
    Counters, SourceKind,
    access::{Access, Grant, SendOptions},
    sources::{Extent, OpenRequest, Opened, Relay, Source},
};

const WINDOW: Duration = Duration::from_millis(200);
/// A source that delivers at some rate is put up with for that rate divided by this, in seconds. So a crawl is noticed
/// at once, and a moment in which this node is busy is not.
const RATE_PER_SECOND_OF_PATIENCE: f64 = (3 << 20) as f64;
/// Runtimes unpack no faster than this.
pub const FAST_ENOUGH: f64 = (64 << 20) as f64;
/// A trial is a second's worth of bytes, but no less than a relaying peer passes on at once.
const SHORTEST_TRIAL: u64 = 512 << 10;
const TRIAL_ANSWER: Duration = Duration::from_secs(5);
const VERDICT_LASTS: Duration = Duration::from_secs(30);
/// After a trial that no source answered.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(2);

impl Relay {
    /// How long it must have been slow, and how many bytes must be left. A peer that is still downloading is as slow as its
    /// own source, and the nodes nearest to that source should be the ones to look for a better one.
    fn patience(self) -> (Duration, u64) {
        match self {
            Self::None => (WINDOW, 0),
            Self::FromOutside => (10 * WINDOW, 0),
            Self::FromPeer => (VERDICT_LASTS, 32 * SHORTEST_TRIAL),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Verdict {
    /// A trial is under way, or has found nothing faster.
    Stay,
    /// With the time to its first byte, and the rate of the source that it has beaten.
    Faster { rival: SourceKind, latency: Duration, than: f64 },
}

/// By the registry, and the kind of source that was slow.
pub type Verdicts = ExpiringMap<(Registry, SourceKind), Verdict>;

/// Watches all the answers of one source for one blob.
pub struct Watch {
    kind: SourceKind,
    /// The sources after it, with their places in the order.
    rivals: Vec<(usize, Arc<dyn Source>)>,
    access: Arc<Access>,
    verdicts: Arc<Verdicts>,
    share: Share,
    pace: Mutex<Pace>,
    delivered: watch::Sender<u64>,
    trial: Mutex<Option<AbortOnDropHandle<()>>>,
    faster: OnceLock<usize>,
    /// Cancelled when its own trial has ended, so that a silent source is judged at once.
    trial_ended: Mutex<CancellationToken>,
}

#[derive(Default)]
struct Pace {
    /// When the current window began, with its bytes and the time for which they were waited.
    window: Option<(Instant, u64, Duration)>,
    /// Of the slow windows in a row.
    slow: (Duration, u64),
    /// In the last window, even if that was only one pause.
    seemed_slow: bool,
}

impl Pace {
    /// Returns for how long it has been slow, and at what rate, if it is too slow. No `bytes` stand for a long silence.
    fn add(&mut self, bytes: u64, waited: Duration, now: Instant) -> Option<(Duration, f64)> {
        let (began, count, waiting) =
            self.window.get_or_insert((if bytes == 0 { now - waited } else { now }, 0, Duration::ZERO));
        (*count, *waiting) = (*count + bytes, *waiting + waited);
        let length = now - *began;
        if length >= WINDOW {
            // Time in which nobody was reading is not the source's, and one pause is no rate.
            let seems_slow =
                *waiting >= length.mul_f64(0.8) && (*count as f64) < FAST_ENOUGH * length.as_secs_f64();
            let seemed_slow = std::mem::replace(&mut self.seemed_slow, seems_slow);
            let is_slow = seems_slow && (length < 5 * WINDOW || bytes == 0 || seemed_slow);
            self.slow =
                if is_slow { (self.slow.0 + length, self.slow.1 + *count) } else { Default::default() };
            self.window = Some((now, 0, Duration::ZERO));
        }
        let seconds = self.slow.0.as_secs_f64();
        let rate = self.slow.1 as f64 / seconds;
        (rate < RATE_PER_SECOND_OF_PATIENCE * seconds).then_some((self.slow.0, rate))
    }
}

impl Watch {
    pub fn new(
        kind: SourceKind,
        rivals: Vec<(usize, Arc<dyn Source>)>,
        access: Arc<Access>,
        verdicts: Arc<Verdicts>,
        share: Share,
    ) -> Arc<Self> {
        let (pace, delivered, trial, faster, trial_ended) = Default::default();
        Arc::new(Self { kind, rivals, access, verdicts, share, pace, delivered, trial, faster, trial_ended })
    }

    pub fn has_rivals(&self) -> bool {
        !self.rivals.is_empty()
    }

    /// After how long without a byte it is suspected.
    pub fn long_silence(&self, opened: &Opened, usual: Duration) -> Duration {
        if self.was_outpaced(opened) { WINDOW } else { usual }
    }

    /// Whether its kind has lately lost a trial. The next blobs then do not wait as long to find the same.
    fn was_outpaced(&self, opened: &Opened) -> bool {
        let subject = (opened.grant.query().name.registry.clone(), self.kind);
        matches!(self.verdicts.get(&subject), Some(Verdict::Faster { .. }))
    }

    /// The place of the source that has proved faster.
    pub fn faster(&self) -> Option<usize> {
        self.faster.get().copied()
    }

    pub async fn trial_ended(&self) {
        let ended = self.trial_ended.lock().clone();
        ended.cancelled().await;
        *self.trial_ended.lock() = CancellationToken::new();
    }

    /// `length` bytes of `opened` have come, after that wait.
    pub fn note(&self, opened: &Opened, length: usize, waited: Duration, counters: &Arc<Counters>) {
        let (query, Extent::Span { start, size: Some(size), .. }) = (opened.grant.query(), opened.extent)
        else {
            return;
        };
        if !self.has_rivals() || query.is_manifest() || query.caller.is_hint() {
            return;
        }
        // An archive is measured in the bytes of the blob that it stands for.
        let expansion = opened.expansion.unwrap_or(1.0);
        self.delivered.send_modify(|bytes| *bytes += (length as f64 / expansion) as u64);
        // A cap, here or at the source, is what the operator wants.
        let waited = if self.share.is_capped() { Duration::ZERO } else { waited };
        let pace = self.pace.lock().add(length as u64, waited, Instant::now());
        let Some((slow_for, rate)) =
            pace.filter(|(_, rate)| opened.least_share.is_none_or(|it| *rate < it as f64))
        else {
            return;
        };
        let (left, (patience, least)) =
            (size.saturating_sub(start.max(*self.delivered.borrow())), opened.relay.patience());
        let rate = rate / expansion;
        let patience = if self.was_outpaced(opened) { WINDOW } else { patience };
        let (subject, seconds_left) = ((query.name.registry.clone(), self.kind), left as f64 / rate);
        if slow_for < patience || left <= least || seconds_left < 2.0 * WINDOW.as_secs_f64() {
            return;
        }
        // To leave an archive is to start again with the blob.
        if opened.expansion.is_some() && left < size / 2 && seconds_left < 4.0 * size as f64 / FAST_ENOUGH {
            return;
        }
        match self.verdicts.get(&subject) {
            Some(Verdict::Faster { rival, latency, than })
                if rate <= 1.5 * than && seconds_left > 2.0 * latency.as_secs_f64() =>
            {
                let index =
                    self.rivals.iter().find(|(_, source)| source.kind() == rival).map(|(index, _)| *index);
                if index.is_some_and(|index| self.faster.set(index).is_ok()) {
                    info!(image = %query.name, digest = %query.digest(), to = rival.as_str(), "leaving a slow source");
                }
            }
            Some(_) => {}
            None => {
                self.verdicts.insert(subject.clone(), Verdict::Stay, VERDICT_LASTS);
                let trial = Trial {
                    access: self.access.clone(),
                    share: self.share.clone(),
                    grant: opened.grant.clone(),
                    counters: counters.clone(),
                    span: size - left.min(SHORTEST_TRIAL.max(rate as u64))..size,
                    rate,
                    margin: if expansion > COMPRESSES_WELL { 1.1 } else { 2.0 },
                    delivered: self.delivered.subscribe(),
                    verdict: (None, subject, self.verdicts.clone()),
                    ended: self.trial_ended.lock().clone(),
                };
                *self.trial.lock() =
                    Some(AbortOnDropHandle::new(tokio::spawn(trial.run(self.rivals.clone()))));
            }
        }
    }
}

struct Trial {
    access: Arc<Access>,
    share: Share,
    grant: Grant,
    counters: Arc<Counters>,
    span: Range<u64>,
    /// Of the slow source, and its bytes so far.
    rate: f64,
    /// How many times as fast the rival must be. On a link that both share, it gains only what the archive wastes.
    margin: f64,
    delivered: watch::Receiver<u64>,
    verdict: (Option<Verdict>, (Registry, SourceKind), Arc<Verdicts>),
    ended: CancellationToken,
}

/// It also ends with its download, and others must not wait for its verdict then.
impl Drop for Trial {
    fn drop(&mut self) {
        let (verdict, subject, verdicts) = &self.verdict;
        verdicts.insert(
            subject.clone(),
            verdict.unwrap_or(Verdict::Stay),
            verdict.map_or(TRY_AGAIN_AFTER, |_| VERDICT_LASTS),
        );
        self.ended.cancel();
    }
}

impl Trial {
    async fn run(mut self, rivals: Vec<(usize, Arc<dyn Source>)>) {
        for (_, rival) in rivals {
            self.verdict.0 = self.race(&*rival).await.or(self.verdict.0);
            if matches!(self.verdict.0, Some(Verdict::Faster { .. })) {
                return;
            }
        }
    }

    /// From its first byte on, the rival must bring the span before the slow source has come within the margin of that.
    async fn race(&self, rival: &dyn Source) -> Option<Verdict> {
        let (ranges, accept, asked) =
            ([ByteRange::of(self.span.clone())], Accept::anything(), Instant::now());
        let options = SendOptions { attempt: Attempt::Optional, deadline: asked + TRIAL_ANSWER };
        let wanted = OpenRequest {
            access: &self.access,
            query: self.grant.query(),
            grant: Some(&self.grant),
            ranges: &ranges,
            accept: &accept,
            options,
        };
        let opened = timeout(TRIAL_ANSWER, rival.open(&wanted))
            .await
            .ok()?
            .ok()
            .filter(|it| it.extent.size() == Some(self.span.end))?;
        let mut opened = self.share.limit(rival.kind(), opened);
        let mut next = async || {
            let length = opened.next().await.ok()??.len();
            self.counters.add_fetched(rival.kind(), length);
            Some(length as u64)
        };
        let (length, mut delivered) = (self.span.end - self.span.start, self.delivered.clone());
        let mut read = next().await?;
        let (latency, before) = (asked.elapsed(), *delivered.borrow());
        let rest = async {
            while read < length {
                read += next().await?;
            }
            // A source that has been silent counts as having brought a trial's worth a second.
            Some(Verdict::Faster { rival: rival.kind(), latency, than: self.rate.max(SHORTEST_TRIAL as f64) })
        };
        tokio::select! {
            biased;
            _ = delivered.wait_for(|bytes| (bytes - before) as f64 >= length as f64 / self.margin) => Some(Verdict::Stay),
            verdict = rest => verdict,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds a steady source is suspected, if within a minute.
    fn suspected_after(rate: u64, waiting_share: f64) -> Option<f64> {
        let (mut pace, began, step) = (Pace::default(), Instant::now(), Duration::from_millis(20));
        (0..3000)
            .find_map(|count| pace.add(rate / 50, step.mul_f64(waiting_share), began + step * count))
            .map(|(time, _)| time.as_secs_f64())
    }

    #[test]
    fn the_slower_a_source_is_the_sooner_it_is_suspected() {
        assert!(suspected_after(128 << 10, 1.0).unwrap() < 0.5);
        assert!((3.0..4.0).contains(&suspected_after(10 << 20, 1.0).unwrap()));
        assert_eq!(suspected_after(100 << 20, 1.0), None);
    }

    #[test]
    fn a_crawl_is_suspected_however_far_apart_its_bursts_are() {
        for gap in [10, 150, 200, 999, 1000, 1001, 1900, 5000].map(Duration::from_millis) {
            let (mut pace, began) = (Pace::default(), Instant::now());
            let burst = (gap.as_secs_f64() * f64::from(64 << 10)) as u64;
            let bursts = 2 + (2 * WINDOW).div_duration_f64(gap) as u32;
            assert!((0..=bursts).any(|count| pace.add(burst, gap, began + gap * count).is_some()), "{gap:?}");
        }
    }

    #[test]
    fn a_slow_reader_is_not_held_against_the_source() {
        assert_eq!(suspected_after(128 << 10, 0.1), None);
    }

    #[test]
    fn a_long_silence_is_suspect_and_one_pause_is_not() {
        let (now, long) = (Instant::now() + VERDICT_LASTS, 10 * WINDOW);
        assert_eq!(Pace::default().add(0, long, now), Some((long, 0.0)));
        let mut pace = Pace::default();
        assert_eq!([pace.add(1, Duration::ZERO, now), pace.add(1, long, now + long)], [None, None]);
    }
}
