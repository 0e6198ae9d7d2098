//! A running pod on the same disk, which reads a file that it has in memory and syncs a small log.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use nearpull_testkit::{Blob, MIB, Random};

use crate::table::seconds;

const HOT: u64 = 64 * MIB;
const PAUSE: Duration = Duration::from_millis(20);

pub struct Files {
    hot: File,
    log: File,
}

impl Files {
    pub fn create(directory: &Path) -> Self {
        let (hot, log) = (directory.join("hot"), directory.join("log"));
        fs::write(&hot, Blob::generate(HOT).bytes()).unwrap();
        // A second read makes its pages active ones.
        (0..2).for_each(|_| drop(fs::read(&hot).unwrap()));
        Self { hot: File::open(hot).unwrap(), log: File::create(log).unwrap() }
    }

    /// With the milliseconds of the slowest read and of the slowest synced write.
    pub fn worst_during<T>(&self, work: impl FnOnce() -> T) -> (T, [f64; 2]) {
        let is_over = AtomicBool::new(false);
        let worst = |step: &mut dyn FnMut()| {
            let mut worst = 0.0_f64;
            while !is_over.load(Ordering::Relaxed) {
                worst = worst.max(1000.0 * seconds(&mut *step));
                thread::sleep(PAUSE);
            }
            worst
        };
        thread::scope(|scope| {
            let mut random = Random::new(1);
            let mut read = move || self.hot.read_exact_at(&mut [0; 4096], random.below(HOT - 4096)).unwrap();
            let mut write =
                || self.log.write_all_at(&[1; 4096], 0).and_then(|()| self.log.sync_all()).unwrap();
            let threads = [scope.spawn(move || worst(&mut read)), scope.spawn(move || worst(&mut write))];
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            is_over.store(true, Ordering::Relaxed);
            (outcome.unwrap(), threads.map(|thread| thread.join().unwrap()))
        })
    }
}
