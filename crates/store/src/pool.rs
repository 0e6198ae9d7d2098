use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

/// A disk that takes longer than this over one small operation is slower than doing without it.
const TIMEOUT: Duration = Duration::from_secs(3);
/// One slow operation may be about one file. So many in a row, with no success between them, are about the disk.
const STALLED_AFTER: usize = 2;

/// Runs disk work off the I/O threads, under a deadline. While the disk is stalled, operations fail at once, so
/// that it costs a bounded number of waits and threads.
///
/// Reads and writes have a pool each: a frozen or full file system still serves hits.
#[derive(Clone)]
pub struct DiskPool {
    threads: Arc<Semaphore>,
    /// Operations that have missed their deadline, since the last one that ended.
    overdue: Arc<AtomicUsize>,
}

impl DiskPool {
    pub fn new(threads: usize) -> Self {
        Self { threads: Arc::new(Semaphore::new(threads)), overdue: Arc::default() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let stalled = || io::Error::new(io::ErrorKind::TimedOut, "the disk is not keeping up");
        if self.overdue.load(Relaxed) >= STALLED_AFTER {
            return Err(stalled());
        }
        let (deadline, overdue) = (Instant::now() + TIMEOUT, self.overdue.clone());
        let thread =
            timeout_at(deadline, self.threads.clone().acquire_owned()).await.map_err(|_| stalled())?;
        let mut task = tokio::task::spawn_blocking(move || {
            let _thread = thread;
            work()
        });
        if let Ok(result) = timeout_at(deadline, &mut task).await {
            overdue.store(0, Relaxed);
            return result?;
        }
        overdue.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            let _ = task.await;
            overdue.store(0, Relaxed);
        });
        Err(stalled())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, SyncSender};

    use super::*;

    /// Runs an operation that does not end until the result is dropped.
    async fn stall(pool: &DiskPool) -> SyncSender<()> {
        let (recover, stall) = mpsc::sync_channel::<()>(0);
        assert_eq!(pool.run(move || Ok(stall.recv())).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        recover
    }

    #[tokio::test]
    async fn one_slow_operation_costs_no_other() {
        let pool = DiskPool::new(4);
        let _slow = stall(&pool).await;
        assert_eq!(pool.run(|| Ok(7)).await.unwrap(), 7);
    }

    #[tokio::test]
    async fn a_stalled_disk_is_not_waited_for_again_until_it_recovers() {
        let pool = DiskPool::new(4);
        let stalled = tokio::join!(stall(&pool), stall(&pool));
        assert!(pool.run(|| Ok(())).await.is_err());

        drop(stalled);
        while pool.overdue.load(Relaxed) > 0 {
            tokio::task::yield_now().await;
        }
        assert_eq!(pool.run(|| Ok(7)).await.unwrap(), 7);
    }
}
