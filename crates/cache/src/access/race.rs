//! The registry against the clock, for tags and digests alike. A silent registry may only be slow.

use std::{future::pending, time::Duration};

use nearpull_oci::Repository;
use nearpull_policy::{Health, Silence};
use nearpull_upstream::{Error, HostHealth, Tuning};
use tokio::time::{Instant, sleep_until};

use super::errors::health_after;
use crate::query::Caller;

/// A long silence is this many brief ones.
const LONG: u32 = 5;
/// Once one request has waited, the next ones of its pull wait only this fraction of a brief silence.
const AGAIN: u32 = 10;

pub struct Race<'a> {
    pub host: &'a HostHealth,
    pub repository: &'a Repository,
    pub caller: &'a Caller,
    pub tuning: &'a Tuning,
    /// A tag may have moved, so it always gets a brief silence in full.
    pub is_tag: bool,
    /// How long one unanswered request counts for the next ones, so that in an outage not every layer waits.
    pub memory: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Winner<T, U> {
    Registry(T),
    Records(U),
}

impl Race<'_> {
    /// Awaits `ask`. If that fails, and as it stays silent for longer, `from_records` may answer instead.
    pub async fn run<T, U, F: Future<Output = Option<U>>>(
        self,
        ask: impl Future<Output = Result<T, Error>>,
        from_records: impl Fn(Health) -> F,
    ) -> Result<Winner<T, U>, Error> {
        let (began, recent) = (Instant::now(), self.host.silence(self.repository));
        let remember = |length| self.host.note_silence(self.repository, length, self.memory);
        if recent.is_some()
            && let Some(answer) = from_records(Health::Silent(Silence::Recent)).await
        {
            return Ok(Winner::Records(answer));
        }

        let brief = self.tuning.stale_after;
        // The other half of the request's time is for the peers and the bucket.
        let long = (brief * LONG).min(self.tuning.answer_timeout / 2).max(brief);
        let again = if self.is_tag { brief } else { brief / AGAIN };
        let in_silence = async {
            for (silence, length) in [(Silence::Brief, brief), (Silence::Long, long)] {
                sleep_until(began + if recent >= Some(length) { again } else { length }).await;
                if let Some(answer) = from_records(Health::Silent(silence)).await {
                    remember(length);
                    return answer;
                }
            }
            pending().await
        };
        let error = tokio::select! {
            biased;
            asked = ask => match asked {
                Ok(answer) => return Ok(Winner::Registry(answer)),
                Err(error) => error,
            },
            answer = in_silence => return Ok(Winner::Records(answer)),
        };

        let Some(health) = health_after(&error, self.caller) else { return Err(error) };
        let Some(answer) = from_records(health).await else { return Err(error) };
        // A gateway's page comes at once, so it costs the next request nothing to ask.
        if health == Health::Down && !self.is_tag && !matches!(error, Error::WrongContent(_)) {
            remember(Duration::ZERO);
        }
        Ok(Winner::Records(answer))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};

    use super::*;
    use crate::query::Origin;

    const NEVER: u64 = 3_600_000;

    /// Races a registry that answers after `latency` ms with records that are good from `needed` on. Returns whether
    /// the registry won, and the ms taken.
    async fn race(host: &HostHealth, is_tag: bool, latency: u64, needed: Silence) -> (bool, u128) {
        let tuning = Tuning {
            stale_after: Duration::from_secs(2),
            answer_timeout: Duration::from_secs(30),
            ..Tuning::default()
        };
        let (repository, caller) = (&"app".parse().unwrap(), &Caller::anonymous(Origin::Node));
        let race =
            Race { host, repository, caller, tuning: &tuning, is_tag, memory: Duration::from_secs(10) };
        let ask = async {
            sleep(Duration::from_millis(latency)).await;
            Ok(())
        };
        let began = Instant::now();
        let winner =
            race.run(ask, |health| async move { (health.silence() >= Some(needed)).then_some(()) }).await;
        (winner.unwrap() == Winner::Registry(()), began.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn a_registry_that_is_only_slow_is_waited_for() {
        for is_tag in [false, true] {
            let host = HostHealth::default();
            assert_eq!(race(&host, is_tag, 1_999, Silence::Brief).await, (true, 1_999));
            assert_eq!(race(&host, is_tag, 9_999, Silence::Long).await, (true, 9_999));
            assert_eq!(race(&host, is_tag, 10_001, Silence::Long).await, (false, 10_000));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn one_wait_shortens_the_next_ones_for_a_while() {
        let host = HostHealth::default();
        assert_eq!(race(&host, false, NEVER, Silence::Recent).await, (false, 2_000));
        assert_eq!(race(&host, false, NEVER, Silence::Recent).await, (false, 0));
        assert_eq!(race(&host, false, NEVER, Silence::Brief).await, (false, 200));
        assert_eq!(race(&host, true, NEVER, Silence::Brief).await, (false, 2_000));
        // The shortened waits have not prolonged it.
        advance(Duration::from_secs(8)).await;
        assert_eq!(race(&host, false, NEVER, Silence::Brief).await, (false, 2_000));
    }

    #[tokio::test(start_paused = true)]
    async fn a_brief_silence_does_not_count_for_a_long_one() {
        let host = HostHealth::default();
        race(&host, false, NEVER, Silence::Brief).await;
        assert_eq!(race(&host, false, NEVER, Silence::Long).await, (false, 10_000));
        assert_eq!(race(&host, false, NEVER, Silence::Long).await, (false, 200));
    }
}
