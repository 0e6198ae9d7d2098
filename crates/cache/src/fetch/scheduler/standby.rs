//! A response that could finish its blob alone is kept until the blob is done, also when ranges have overtaken it.
//! A direct client would need no further request, and the next one may be refused: logins expire, and servers throttle.

use std::time::Duration;

use tokio::time::Instant;

/// A server closes a response that nobody reads. So after this long it is read, at this share of the download's pace.
const IDLE_FOR: Duration = Duration::from_secs(5);
const KEEP_ALIVE_SHARE: u64 = 32;
/// While it is relied on, the pause between new requests doubles from the first of these up to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(10));

#[derive(Debug)]
pub struct Standby<C> {
    pub connection: C,
    since: Instant,
    /// How much it has read of what other connections had brought.
    pub read_again: u64,
    /// New requests that have failed in a row. While there are any, it is read at full speed.
    pub failures: u32,
    /// Its reader waits for [`super::Order::Resume`].
    pub is_paused: bool,
}

impl<C> Standby<C> {
    pub fn new(connection: C, now: Instant) -> Self {
        Self { connection, since: now, read_again: 0, failures: 0, is_paused: true }
    }

    pub fn may_read(&self, arrived_bytes: u64, now: Instant) -> bool {
        self.failures > 0
            || (now > self.since + IDLE_FOR && self.read_again < arrived_bytes / KEEP_ALIVE_SHARE)
    }

    /// A new request has failed. Returns the pause before the next.
    pub fn take_over(&mut self) -> Duration {
        self.failures += 1;
        PAUSES.1.min(PAUSES.0 * 2_u32.pow((self.failures - 1).min(16)))
    }
}
