//! The one deadline and the one allowance of retries that travel with a request.

use std::{fmt::Display, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use http::StatusCode;
use nearpull_upstream::{Attempt, Error, Tuning};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::access::SendOptions;

const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_factor(3.0)
    .with_max_delay(Duration::from_secs(2));
/// How long a blob waits out `Retry-After` in all. containerd ignores the header, and CRI-O cannot fall back.
const BLOB_RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// A manifest or a list. Every client can fall back from these, and repeats a 429 itself.
    Lookup,
    Blob,
    /// The rest of a blob whose response has begun. The client has no way around it, so it is tried for longer.
    Resume,
}

/// Clones draw on the same retries.
#[derive(Clone)]
pub struct Budget {
    purpose: Purpose,
    started: Instant,
    /// No retry begins after this.
    last_retry: Instant,
    deadline: Instant,
    pauses: Arc<Mutex<ExponentialBackoff>>,
}

impl Budget {
    pub fn for_lookup(tuning: &Tuning) -> Self {
        Self::new(Purpose::Lookup, 3, tuning.answer_timeout, tuning.answer_timeout)
    }

    /// A registry that `has_answered` for the pull is slow rather than down, and a direct client would wait for it.
    pub fn for_blob(tuning: &Tuning, has_answered: bool) -> Self {
        let limit = if has_answered { tuning.layer_timeout } else { tuning.answer_timeout };
        Self::new(Purpose::Blob, 3, tuning.answer_timeout, limit)
    }

    /// A transfer gets a new one whenever it has made progress.
    pub fn for_resume(tuning: &Tuning) -> Self {
        Self::new(Purpose::Resume, 7, tuning.answer_timeout, tuning.layer_timeout)
    }

    fn new(purpose: Purpose, retries: usize, retry_for: Duration, limit: Duration) -> Self {
        let (started, pauses) = (Instant::now(), PAUSES.with_max_times(retries).build());
        let pauses = Arc::new(Mutex::new(pauses));
        Self { purpose, started, last_retry: started + retry_for, deadline: started + limit, pauses }
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// How the first request under this budget is sent.
    pub fn first_attempt(&self) -> Attempt {
        if self.purpose == Purpose::Resume { Attempt::Retry } else { Attempt::First }
    }

    pub fn first_options(&self) -> SendOptions {
        SendOptions { attempt: self.first_attempt(), deadline: self.deadline }
    }

    /// Spends a retry on `error`, and says how long to pause first. `None` means that the error stands.
    pub fn retry(&self, error: &Error) -> Option<Duration> {
        let wait = error.retry_after();
        let is_worth_it = match (self.purpose, wait) {
            _ if !error.is_retryable() => false,
            (Purpose::Resume, _) => true,
            (Purpose::Blob, Some(wait)) => self.started.elapsed().saturating_add(wait) <= BLOB_RETRY_AFTER,
            (Purpose::Lookup, _)
                if wait.is_some() || error.status() == Some(StatusCode::TOO_MANY_REQUESTS) =>
            {
                false
            }
            // The runtime may have another way to a server that nearpull cannot reach.
            _ => !matches!(error, Error::Unreachable(_) | Error::Timeout(_)),
        };
        let pause = is_worth_it.then(|| self.pauses.lock().next())??;
        let pause = wait.unwrap_or(pause);
        (pause < self.last_retry.saturating_duration_since(Instant::now())).then_some(pause)
    }

    /// Waits for `work`, which waits for `server`, until the deadline.
    pub async fn within<T>(
        &self,
        server: impl Display,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = timeout_at(self.deadline, work).await;
        result.unwrap_or_else(|_| Err(Error::timeout(server, self.deadline - self.started)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(status: u16, retry_after: Option<u64>, is_quota_spent: bool) -> Error {
        Error::Status {
            server: "a".into(),
            status: status.try_into().unwrap(),
            body: Default::default(),
            retry_after: retry_after.map(Duration::from_secs),
            is_quota_spent,
        }
    }

    /// How many retries a lookup, a blob and a resumed transfer spend on `error`.
    fn retries(error: &Error) -> [usize; 3] {
        let tuning = Tuning::default();
        [Budget::for_lookup(&tuning), Budget::for_blob(&tuning, false), Budget::for_resume(&tuning)]
            .map(|budget| std::iter::from_fn(|| budget.clone().retry(error)).count())
    }

    #[tokio::test(start_paused = true)]
    async fn only_failures_that_may_pass_are_retried_and_clones_share_the_count() {
        assert_eq!(retries(&status(503, None, false)), [3, 3, 7]);
        assert_eq!(retries(&status(429, None, false)), [0, 3, 7]);
        assert_eq!(retries(&status(429, Some(10), false)), [0, 0, 7]);
        assert_eq!(retries(&Error::Unreachable("a".into())), [0, 0, 7]);
        for error in
            [status(429, None, true), status(429, Some(60), false), status(404, None, false), Error::Busy]
        {
            assert_eq!(retries(&error), [0, 0, 0], "{error}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_layer_is_waited_for_once_the_registry_has_answered() {
        let slow = || async {
            tokio::time::sleep(Duration::from_secs(25)).await;
            Ok(())
        };
        assert!(Budget::for_blob(&Tuning::default(), true).within("a", slow()).await.is_ok());
        let silent = Budget::for_blob(&Tuning::default(), false).within("a", slow()).await;
        assert!(matches!(silent, Err(Error::Timeout(_))));
    }
}
