//! One reader's view of a download. That of a file holds up nobody, and that of a window holds up others only a little.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use nearpull_store::Verifier;
use nearpull_upstream::Error;
use tokio::time::{Instant, timeout};

use super::{Download, DownloadHandle, State, window::Cursor, writer::BLOCK};

/// A reader puts up with slower ones for this long and this share of its time, and never for longer than the last at once.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_SHARE: f64 = 0.1;
const LONGEST_HOLD_UP: Duration = Duration::from_secs(5);

pub struct Reader(DownloadHandle);

pub enum Step<T> {
    Next(T),
    /// The disk has failed, or the window has moved on. If the rest runs to the blob's end, this verifier has hashed all
    /// before it.
    GoOnAlone(Option<Verifier>),
}

impl Reader {
    pub fn new(handle: DownloadHandle) -> Self {
        Self(handle)
    }

    /// Waits until some of `wanted` can be had, and returns up to where.
    pub async fn wait(&self, wanted: Range<u64>) -> Result<Step<u64>, Error> {
        let is_due =
            |state: &State| state.readable() > wanted.start || !matches!(state, State::Running { .. });
        match self.0.download().wait_for(is_due).await {
            state if state.readable() > wanted.start => Ok(Step::Next(state.readable())),
            State::Paused { refusal: error, .. } | State::Failed { error, .. } => Err(error),
            State::DiskFailed { verifier, .. } => Ok(self.alone(Some(*verifier), wanted)),
            _ => Err(Error::broken("the download was abandoned")),
        }
    }

    /// Where a window takes over from the file, if that has been given up.
    pub fn end_of_file(&self) -> Option<u64> {
        self.0.download().window.get().map(|window| window.first)
    }

    fn alone<T>(&self, verifier: Option<Verifier>, wanted: Range<u64>) -> Step<T> {
        let is_to_the_end = self.0.download().target().is_some_and(|target| target.size == wanted.end);
        Step::GoOnAlone(verifier.filter(|it| is_to_the_end && it.position() == wanted.start))
    }
}

pub struct WindowReader {
    reader: Reader,
    cursor: Cursor,
    began: Instant,
    /// For how long slower readers have kept it waiting.
    held_back: Duration,
}

impl WindowReader {
    /// `None` if the window has moved past `position`.
    pub fn new(reader: Reader, position: u64) -> Option<Self> {
        let download = reader.0.download();
        let verifier = Verifier::new(download.query.digest());
        let cursor = download.window.get()?.cursor(position, download.state().readable(), Some(verifier))?;
        Some(Self { reader, cursor, began: Instant::now(), held_back: Duration::ZERO })
    }

    pub fn download(&self) -> &Arc<Download> {
        self.reader.0.download()
    }

    /// The first bytes of `wanted`.
    pub async fn next(&mut self, wanted: Range<u64>) -> Result<Step<Bytes>, Error> {
        loop {
            let position = wanted.start.min(self.reader.0.download().state().readable());
            self.cursor.skip_to(position);
            match self.wait(position..wanted.end).await? {
                Step::Next(readable) if readable <= wanted.start => {}
                Step::Next(readable) => {
                    return Ok(match self.cursor.read(wanted.start..wanted.end.min(readable)) {
                        Some(bytes) => Step::Next(bytes),
                        None => self.reader.alone(self.cursor.verifier.take(), wanted),
                    });
                }
                Step::GoOnAlone(verifier) => return Ok(self.reader.alone(verifier, wanted)),
            }
        }
    }

    async fn wait(&mut self, wanted: Range<u64>) -> Result<Step<u64>, Error> {
        if self.cursor.is_held_back(wanted.start + BLOCK) {
            let allowed = PATIENCE + self.began.elapsed().mul_f64(PATIENCE_SHARE);
            let (patience, since) =
                (allowed.saturating_sub(self.held_back).min(LONGEST_HOLD_UP), Instant::now());
            let step = timeout(patience, self.reader.wait(wanted.clone())).await;
            self.held_back += since.elapsed();
            match step {
                Ok(step) => return step,
                Err(_) => self.cursor.leave_others_behind(wanted.start),
            }
        }
        self.reader.wait(wanted).await
    }
}
