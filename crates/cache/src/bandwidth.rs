//! A cap on the bytes a second that many transfers move together. It is a token bucket, kept as one time: that at which
//! all bytes so far are paid for.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

/// Transfers take turns of this length, so that each of many still moves often.
const TURN: Duration = Duration::from_millis(10);
/// Unused time is saved up to this.
const BURST: Duration = Duration::from_millis(100);
/// What yields to others still gets a turn this often, so that nobody takes it for dead.
const LONGEST_WAIT: Duration = Duration::from_secs(4);
const REACHED_LASTS: Duration = Duration::from_millis(500);

/// In bytes a second.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(u64);

impl Rate {
    /// `None` below 16 KiB a second, where a turn would be a fraction of a packet.
    pub fn new(bytes_a_second: u64) -> Option<Self> {
        (bytes_a_second >= 16 << 10).then_some(Self(bytes_a_second))
    }

    pub fn get(self) -> u64 {
        self.0
    }
}

/// Who gets the bandwidth when there is too little. Each takes only what those before it leave.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    WaitingPod,
    Peer,
    Background,
}

impl Precedence {
    /// How much must have been saved up. That never happens while those before it want all.
    fn spare(self) -> Option<Duration> {
        match self {
            Self::WaitingPod => None,
            Self::Peer => Some(2 * TURN),
            Self::Background => Some(5 * TURN),
        }
    }
}

pub struct Bandwidth {
    rate: Rate,
    state: Mutex<State>,
}

struct State {
    paid_until: Instant,
    /// When a transfer last had to wait.
    reached: Option<Instant>,
}

impl Bandwidth {
    pub fn new(rate: Rate) -> Arc<Self> {
        Arc::new(Self { rate, state: Mutex::new(State { paid_until: Instant::now(), reached: None }) })
    }

    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// While this holds, a transfer's pace says nothing about its source.
    pub fn is_reached(&self) -> bool {
        self.state.lock().reached.is_some_and(|time| time.elapsed() < REACHED_LASTS)
    }

    /// The same bytes, within the cap. `body` is not read while they wait, so its own deadlines do not run.
    pub fn pace<E: Send>(
        self: Arc<Self>,
        body: impl Stream<Item = Result<Bytes, E>> + Send + Unpin,
        precedence: impl Fn() -> Precedence + Send + Sync,
    ) -> impl Stream<Item = Result<Bytes, E>> + Send {
        let turn = (self.rate.0 as f64 * TURN.as_secs_f64()) as usize;
        let state = (self, body, precedence, Bytes::new());
        stream::try_unfold(state, move |(bandwidth, mut body, precedence, mut held)| async move {
            if held.is_empty() {
                let Some(bytes) = body.try_next().await? else { return Ok(None) };
                held = bytes;
            }
            let piece = held.split_to(held.len().min(turn));
            bandwidth.wait_for_turn(piece.len(), &precedence).await;
            Ok(Some((piece, (bandwidth, body, precedence, held))))
        })
    }

    async fn wait_for_turn(&self, length: usize, precedence: impl Fn() -> Precedence) {
        let began = Instant::now();
        loop {
            match self.reserve(length, precedence().spare().filter(|_| began.elapsed() < LONGEST_WAIT)) {
                Some(start) if start > Instant::now() => return sleep_until(start).await,
                Some(_) => return,
                None => sleep(TURN).await,
            }
        }
    }

    /// When the bytes may go. `None` if less than `spare` is saved up.
    fn reserve(&self, length: usize, spare: Option<Duration>) -> Option<Instant> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let start = state.paid_until.max(now.checked_sub(BURST).unwrap_or(now));
        if start + spare.unwrap_or_default() > now {
            state.reached = Some(now);
            if spare.is_some() {
                return None;
            }
        }
        state.paid_until = start + Duration::from_secs_f64(length as f64 / self.rate.0 as f64);
        Some(start)
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, pin::pin};

    use futures_util::{StreamExt, future::join_all};

    use super::{Precedence::*, *};

    const MINUTE: Duration = Duration::from_secs(60);

    /// Each transfer's share of the cap in a minute, and its longest wait. Its source takes `pause` for each 64 KiB.
    async fn run(rate: u64, transfers: &[(Precedence, Duration)]) -> Vec<(f64, Duration)> {
        static CHUNK: [u8; 64 << 10] = [0; _];
        let (bandwidth, end) = (Bandwidth::new(Rate::new(rate).unwrap()), Instant::now() + MINUTE);
        let transfer = async |&(precedence, pause): &(Precedence, Duration)| {
            let source =
                stream::repeat(Ok::<_, Infallible>(Bytes::from_static(&CHUNK))).then(move |it| async move {
                    if !pause.is_zero() {
                        sleep(pause).await;
                    }
                    it
                });
            let mut paced = pin!(bandwidth.clone().pace(source.boxed(), move || precedence));
            let (mut bytes, mut longest) = (0, Duration::ZERO);
            while let asked = Instant::now()
                && asked < end
            {
                bytes += paced.next().await.unwrap().unwrap().len();
                longest = longest.max(asked.elapsed());
            }
            (bytes as f64 / MINUTE.as_secs_f64() / rate as f64, longest)
        };
        join_all(transfers.iter().map(transfer)).await
    }

    #[tokio::test(start_paused = true)]
    async fn the_cap_is_reached_and_held_at_any_rate_by_any_number_of_transfers() {
        for rate in [16 << 10, 1 << 20, 50 << 20] {
            for (precedence, count) in [(WaitingPod, 1), (WaitingPod, 32), (Background, 1), (Background, 8)] {
                let ended = run(rate, &vec![(precedence, Duration::ZERO); count]).await;
                let total: f64 = ended.iter().map(|(share, _)| share).sum();
                assert!((0.97..1.1).contains(&total), "{total} of {rate} by {count} {precedence:?}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiting_pod_goes_first_and_the_others_stay_alive() {
        for [first, second] in [[WaitingPod, Peer], [WaitingPod, Background], [Peer, Background]] {
            let ended = run(1 << 20, &[(second, Duration::ZERO), (first, Duration::ZERO)]).await;
            assert!(
                ended[1].0 > 0.97 && ended[0].1 < LONGEST_WAIT + 5 * TURN,
                "{first:?} {second:?} {ended:?}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn background_work_gets_what_a_pod_leaves() {
        let ended =
            run(1 << 20, &[(WaitingPod, Duration::from_millis(250)), (Background, Duration::ZERO)]).await;
        assert!(ended[0].0 > 0.18 && ended[0].0 + ended[1].0 > 0.97, "{ended:?}");
    }
}
