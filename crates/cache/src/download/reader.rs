//! One reader's view of a download. It holds up neither the download nor other readers.

use std::ops::Range;

use nearpull_store::Verifier;
use nearpull_upstream::Error;

use super::{DownloadHandle, State};

pub struct Reader(DownloadHandle);

pub enum Step {
    ReadTo(u64),
    /// The disk has failed. If the rest runs to the blob's end, this verifier has hashed all before it.
    GoOnAlone(Option<Verifier>),
}

impl Reader {
    pub fn new(handle: DownloadHandle) -> Self {
        Self(handle)
    }

    /// Waits until some of `wanted` can be had.
    pub async fn wait(&self, wanted: Range<u64>) -> Result<Step, Error> {
        let download = self.0.download();
        let is_due =
            |state: &State| state.readable() > wanted.start || !matches!(state, State::Running { .. });
        match download.wait_for(is_due).await {
            state if state.readable() > wanted.start => Ok(Step::ReadTo(state.readable())),
            State::Paused { refusal: error, .. } | State::Failed { error, .. } => Err(error),
            State::DiskFailed { verifier, .. } => {
                let is_to_the_end = download.target().is_some_and(|target| target.file.size() == wanted.end);
                Ok(Step::GoOnAlone(
                    Some(*verifier).filter(|it| is_to_the_end && it.position() == wanted.start),
                ))
            }
            _ => Err(Error::broken("the download was abandoned")),
        }
    }
}
