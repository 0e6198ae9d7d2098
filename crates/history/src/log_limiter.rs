use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Keeps one kind of line from flooding the log.
pub struct LogLimiter {
    lines: u32,
    period: Duration,
    /// When the period began, the lines in it, and those left out since the last one written.
    state: Mutex<(Instant, u32, u64)>,
}

impl LogLimiter {
    pub fn new(lines: u32, period: Duration) -> Self {
        Self { lines, period, state: Mutex::new((Instant::now(), 0, 0)) }
    }

    /// Whether to write a line now, and if so how many were left out before it, if any were.
    pub fn admit(&self) -> Option<Option<u64>> {
        let (began, lines, left_out) = &mut *self.state.lock();
        if began.elapsed() >= self.period {
            (*began, *lines) = (Instant::now(), 0);
        }
        if *lines == self.lines {
            *left_out += 1;
            return None;
        }
        *lines += 1;
        Some(Some(std::mem::take(left_out)).filter(|count| *count > 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_cut_and_counted() {
        let limiter = LogLimiter::new(2, Duration::from_secs(10));
        assert_eq!([(); 5].map(|()| limiter.admit()), [Some(None), Some(None), None, None, None]);
        tokio::time::advance(Duration::from_secs(10)).await;
        assert_eq!([(); 2].map(|()| limiter.admit()), [Some(Some(3)), Some(None)]);
    }
}
