//! Ends a process whose serving loop has wedged. A hung mirror blocks every pull on its node; a dead one costs nothing.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

/// The watchdog counts its own ticks and not the clock, so a machine that was suspended looks no worse.
const TICKS: u32 = 10;

/// For each serving loop, the ticks since it last turned.
pub struct Heartbeat {
    silences: Box<[AtomicU32]>,
    tick: Duration,
}

impl Heartbeat {
    pub fn new(loops: usize, limit: Duration) -> Arc<Self> {
        Arc::new(Self { silences: (0..loops).map(|_| AtomicU32::new(0)).collect(), tick: limit / TICKS })
    }

    /// How often an idle loop must turn.
    pub fn interval(&self) -> Duration {
        self.tick
    }

    pub fn beat(&self, index: usize) {
        self.silences[index].store(0, Relaxed);
    }

    pub fn is_beating(&self) -> bool {
        self.silences.iter().all(|silence| silence.load(Relaxed) <= TICKS / 2)
    }

    /// Returns whether a loop has now been silent for too long.
    fn tick(&self) -> bool {
        self.silences
            .iter()
            .map(|silence| silence.fetch_add(1, Relaxed))
            .max()
            .is_some_and(|longest| longest >= TICKS)
    }
}

pub fn start(heartbeat: Arc<Heartbeat>) -> io::Result<()> {
    // A process that is frozen as a whole cannot end itself.
    if let Some(limit) = sd_notify::watchdog_enabled() {
        let reassure = move || {
            loop {
                let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
                thread::sleep(limit / TICKS);
            }
        };
        thread::Builder::new().name("systemd".into()).spawn(reassure)?;
    }
    let watch = move || {
        while !heartbeat.tick() {
            thread::sleep(heartbeat.tick);
        }
        tracing::error!("the serving loop has stopped turning; exiting, so that the runtime falls back");
        // For the log's own thread.
        thread::sleep(Duration::from_millis(50));
        get_out_of_the_way();
    };
    thread::Builder::new().name("watchdog".into()).spawn(watch).map(drop)
}

/// The kernel's default for `fs.nr_open`. It hands out the lowest free number, so a descriptor above this is never in use.
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// Exiting alone would not do: the kernel closes a process's sockets only when its last thread has gone, and one
/// that is stuck on a disk never goes. Nor would `shutdown`, which also stops a successor's copy of a listener.
#[expect(unsafe_code, reason = "it closes descriptors that other threads own")]
fn get_out_of_the_way() -> ! {
    // SAFETY: the process ends with the next call. Until then other threads may get EBADF, which is harmless.
    unsafe {
        // Linux before 5.9 lacks the call, and older seccomp profiles deny it.
        if libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) != 0 {
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
            (3..limit.unwrap_or(u64::MAX).min(MOST_DESCRIPTORS)).for_each(|descriptor| {
                libc::close(descriptor as libc::c_int);
            });
        }
        libc::_exit(libc::EXIT_FAILURE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_silent_loop_is_first_unhealthy_and_then_fatal() {
        let heartbeat = Heartbeat::new(2, Duration::from_secs(10));
        let mut seen = Vec::new();
        for _ in 0..=TICKS {
            heartbeat.beat(0);
            seen.push((heartbeat.tick(), heartbeat.is_beating()));
        }
        seen.dedup();
        assert_eq!(seen, [(false, true), (false, false), (true, false)]);
        heartbeat.beat(1);
        assert!(!heartbeat.tick() && heartbeat.is_beating());
    }
}
