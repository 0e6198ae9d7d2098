use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Error, ExpiringMap};

const REMEMBERED: usize = 1024;
/// Twice the default limit of client connections, since work outlasts a client that leaves.
const MOST_RUNNING: usize = 8192;

type Pending<T> = watch::Receiver<Option<Result<T, Error>>>;

/// Does a piece of work once for all who ask for it at the same time, and remembers a success for as long as
/// the work says. The work runs to its end even if they all leave, so it must have a deadline of its own.
pub struct SingleFlight<K, T>(Arc<Shared<K, T>>);

struct Shared<K, T> {
    running: Mutex<HashMap<K, Pending<T>>>,
    done: ExpiringMap<K, T>,
}

impl<K: Hash + Eq, T: Clone> Default for SingleFlight<K, T> {
    fn default() -> Self {
        Self(Arc::new(Shared { running: Mutex::default(), done: ExpiringMap::new(REMEMBERED) }))
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, T: Clone + Send + Sync + 'static> SingleFlight<K, T> {
    pub async fn get<F>(&self, key: K, work: impl FnOnce() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<(T, Duration), Error>> + Send + 'static,
    {
        let mut pending = {
            let mut running = self.0.running.lock();
            if let Some(value) = self.peek(&key) {
                return Ok(value);
            } else if let Some(pending) = running.get(&key).filter(|pending| pending.has_changed().is_ok()) {
                pending.clone()
            } else if running.len() >= MOST_RUNNING {
                return Err(Error::Busy);
            } else {
                let pending = self.start(key.clone(), Box::pin(work()));
                running.insert(key, pending.clone());
                pending
            }
        };
        let result = pending.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::broken("the request was abandoned")))
    }

    /// Shares work in progress, and remembers nothing.
    pub async fn share<F>(&self, key: K, work: impl FnOnce() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let once = || {
            let work = work();
            async { Ok((work.await?, Duration::ZERO)) }
        };
        self.get(key, once).await
    }

    /// What is remembered now.
    pub fn peek(&self, key: &K) -> Option<T> {
        self.0.done.get(key)
    }

    /// Forgets a value, unless a newer one has taken its place.
    pub fn forget_if(&self, key: &K, is_outdated: impl FnOnce(&T) -> bool) {
        self.0.done.remove_if(key, is_outdated);
    }

    fn start(&self, key: K, work: BoxFuture<'static, Result<(T, Duration), Error>>) -> Pending<T> {
        let (shared, (sender, pending)) = (self.0.clone(), watch::channel(None));
        tokio::spawn(async move {
            let result = work.await;
            let mut running = shared.running.lock();
            running.remove(&key);
            if let Ok((value, lifetime)) = result.as_ref()
                && !lifetime.is_zero()
            {
                shared.done.insert(key, value.clone(), *lifetime);
            }
            sender.send_replace(Some(result.map(|(value, _)| value)));
        });
        pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn work_is_shared_and_then_remembered_for_its_lifetime() {
        let single_flight = SingleFlight::default();
        let get = |value| single_flight.get("key", move || async move { Ok((value, MINUTE)) });
        let (first, second) = tokio::join!(get(1), get(2));
        assert_eq!([first.unwrap(), second.unwrap(), get(3).await.unwrap()], [1, 1, 1]);
        tokio::time::advance(MINUTE).await;
        assert_eq!((single_flight.peek(&"key"), get(4).await.unwrap()), (None, 4));
        single_flight.forget_if(&"key", |value| *value == 1);
        assert_eq!(single_flight.peek(&"key"), Some(4));
    }

    #[tokio::test]
    async fn a_failure_is_not_remembered() {
        let single_flight = SingleFlight::default();
        assert!(single_flight.get("key", || async { Err(Error::Busy) }).await.is_err());
        assert_eq!(single_flight.share("key", || async { Ok(1) }).await.unwrap(), 1);
        assert!(single_flight.0.running.lock().is_empty() && single_flight.peek(&"key").is_none());
    }
}
