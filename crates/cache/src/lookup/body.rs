//! The bytes of a blob response.

pub mod answer;
pub mod pass_through;

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use nearpull_store::Blob;
use nearpull_upstream::Error;

use self::pass_through::PassThroughs;
use super::read_ahead::ClientGuard;
use crate::{
    access::Grant,
    download::{Permit, Reader, Step, WindowReader},
    fetch::{Part, PassThrough},
};

/// How much of a file is copied into memory at a time.
const COPIED_PIECE: u64 = 128 << 10;

pub enum Piece {
    Bytes(Bytes),
    /// A part of a file, checked and in memory, which a socket can send with no copy.
    File(Arc<Blob>, Range<u64>),
}

pub struct BlobBody {
    state: State,
    /// Tells read-ahead that the pull goes on.
    client_guard: Option<ClientGuard>,
    _slot: Option<Arc<Permit>>,
}

enum State {
    /// `span` of a file is still to go. With a `reader`, the file is still being downloaded.
    File {
        blob: Arc<Blob>,
        span: Range<u64>,
        reader: Option<Reader>,
        fallback: Option<Fallback>,
    },
    Window {
        span: Range<u64>,
        reader: Box<WindowReader>,
        fallback: Option<Fallback>,
    },
    Stream(Box<PassThrough>),
    /// A source's answer as it is.
    Relayed(Box<Part>),
}

/// With which a response goes on from the next source if the disk fails, the file is damaged or the window moves on.
pub(crate) type Fallback = Arc<(Grant, PassThroughs)>;

impl BlobBody {
    pub(crate) fn of_file(
        blob: Arc<Blob>,
        span: Range<u64>,
        reader: Option<Reader>,
        fallback: Option<Fallback>,
    ) -> Self {
        Self::new(State::File { blob, span, reader, fallback }, None)
    }

    pub(crate) fn of_window(span: Range<u64>, reader: WindowReader, fallback: Option<Fallback>) -> Self {
        Self::new(State::Window { span, reader: Box::new(reader), fallback }, None)
    }

    pub(super) fn streamed(stream: PassThrough, permit: Arc<Permit>) -> Self {
        Self::new(State::Stream(Box::new(stream)), Some(permit))
    }

    pub(super) fn relayed(part: Part, permit: Arc<Permit>) -> Self {
        Self::new(State::Relayed(Box::new(part)), Some(permit))
    }

    fn new(state: State, permit: Option<Arc<Permit>>) -> Self {
        Self { state, client_guard: None, _slot: permit }
    }

    pub(super) fn attach(&mut self, client_guard: Option<ClientGuard>) {
        self.client_guard = client_guard;
    }

    /// Whether both follow one download through its window.
    pub fn continues(&self, earlier: &Self) -> bool {
        match (&self.state, &earlier.state) {
            (State::Window { reader, .. }, State::Window { reader: other, .. }) => {
                Arc::ptr_eq(reader.download(), other.download())
            }
            _ => false,
        }
    }

    /// The next bytes, in memory.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        match self.next_piece(COPIED_PIECE).await? {
            Some(Piece::File(blob, span)) => blob.read(span).await.map(Some).map_err(unreadable),
            Some(Piece::Bytes(bytes)) => Ok(Some(bytes)),
            None => Ok(None),
        }
    }

    /// Waits for more of the file, and returns how much it now has. `None` is the end, or a blob that is not being stored.
    pub async fn follow(&mut self) -> Result<Option<u64>, Error> {
        let State::File { span, reader, .. } = &mut self.state else { return Ok(None) };
        span.start = match reader {
            _ if span.is_empty() => return Ok(None),
            None => span.end,
            Some(reader) => match reader.wait(span.clone()).await? {
                Step::Next(end) if reader.end_of_file().is_none() => end.min(span.end),
                _ => return Ok(None),
            },
        };
        Ok(Some(span.start))
    }

    /// The next piece. If it is of a file, it is no longer than `longest`.
    pub async fn next_piece(&mut self, longest: u64) -> Result<Option<Piece>, Error> {
        let piece = self.advance(longest).await?;
        let is_last = match &self.state {
            State::File { span, .. } | State::Window { span, .. } => span.is_empty(),
            State::Stream(stream) => stream.is_finished(),
            State::Relayed(_) => piece.is_none(),
        };
        if is_last {
            self.client_guard.take().into_iter().for_each(ClientGuard::finish);
        }
        Ok(piece)
    }

    async fn advance(&mut self, longest: u64) -> Result<Option<Piece>, Error> {
        loop {
            let (span, fallback, error, verifier) = match &mut self.state {
                State::Stream(stream) => return Ok(Box::pin(stream.next()).await?.map(Piece::Bytes)),
                State::Relayed(part) => return Ok(part.next().await?.map(Piece::Bytes)),
                State::File { span, .. } | State::Window { span, .. } if span.is_empty() => return Ok(None),
                State::Window { span, reader, fallback } => {
                    match Box::pin(reader.next(span.clone())).await? {
                        Step::Next(bytes) => {
                            span.start += bytes.len() as u64;
                            return Ok(Some(Piece::Bytes(bytes)));
                        }
                        Step::GoOnAlone(verifier) => (span, fallback, left_behind(), verifier),
                    }
                }
                State::File { blob, span, reader, fallback } => {
                    let step = match reader {
                        None => Step::Next(span.end),
                        Some(reader) => Box::pin(reader.wait(span.clone())).await?,
                    };
                    match step {
                        Step::Next(readable) => {
                            let end = reader.as_ref().and_then(Reader::end_of_file).unwrap_or(u64::MAX);
                            if let Some(reader) = reader.take_if(|_| span.start >= end) {
                                let reader = WindowReader::new(reader, span.start).ok_or_else(left_behind)?;
                                let (span, fallback) = (span.clone(), fallback.take());
                                self.state = State::Window { span, reader: Box::new(reader), fallback };
                                continue;
                            }
                            let end = span.end.min(readable).min(end);
                            let piece = span.start..end.min(span.start.saturating_add(longest));
                            let Err(error) = blob.load(piece.clone()).await else {
                                span.start = piece.end;
                                return Ok(Some(Piece::File(blob.clone(), piece)));
                            };
                            (span, fallback, unreadable(error), None)
                        }
                        Step::GoOnAlone(verifier) => {
                            (span, fallback, Error::broken("the disk cannot take the blob"), verifier)
                        }
                    }
                }
            };
            let (grant, streams) = &*fallback.take().ok_or(error)?;
            let stream = Box::pin(streams.resume(grant.clone(), span.clone())).await?;
            self.state = State::Stream(Box::new(stream.verified_by(verifier)));
        }
    }
}

fn left_behind() -> Error {
    Error::broken("faster readers have gone on without this one")
}

fn unreadable(error: std::io::Error) -> Error {
    Error::broken(format_args!("cannot read the cached blob: {error}"))
}
