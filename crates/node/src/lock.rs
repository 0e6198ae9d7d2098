use std::{
    fs::{File, TryLockError},
    io, thread,
    time::{Duration, Instant},
};

/// Locks `file` for this process alone until it is closed. `flock` has no deadline, so this polls.
pub(crate) fn lock_within(file: File, time_limit: Duration) -> io::Result<File> {
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if started.elapsed() >= time_limit => {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "another program holds its lock"));
            }
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
        }
    }
}
