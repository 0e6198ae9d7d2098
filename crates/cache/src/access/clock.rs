//! The time by which records are dated and judged.

use std::time::SystemTime;

#[cfg(not(test))]
pub fn now() -> SystemTime {
    SystemTime::now()
}

/// It follows tokio's clock, which a test can pause and advance.
#[cfg(test)]
pub fn now() -> SystemTime {
    use tokio::time::Instant;

    thread_local!(static START: (SystemTime, Instant) = (SystemTime::now(), Instant::now()));
    START.with(|(time, instant)| *time + instant.elapsed())
}
