use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

/// The deadline of every wait. Only a failing test reaches it, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `happened` says so.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// Runs `work` on `count` threads at once, and returns the results in order.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Holds responses back until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    open: bool,
    arrivals: usize,
}

impl Gate {
    pub fn closed() -> Self {
        Self::default()
    }

    pub fn open(&self) {
        self.0.0.lock().open = true;
        self.0.1.notify_all();
    }

    /// How many responses have reached the gate.
    pub fn arrivals(&self) -> usize {
        self.0.0.lock().arrivals
    }

    #[track_caller]
    pub fn wait_for(&self, arrivals: usize) {
        eventually(&format!("{arrivals} responses reach the gate"), || self.arrivals() >= arrivals);
    }

    pub(crate) fn pass(&self) {
        let mut state = self.0.0.lock();
        state.arrivals += 1;
        // Longer than a test waits, so that none passes because its gate gave way.
        self.0.1.wait_while_for(&mut state, |state| !state.open, 2 * PATIENCE);
    }
}
