//! One connection's answer, as the pieces of the blob that no other connection has brought.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;
use nearpull_upstream::Error;

use crate::{
    fetch::{Connection, Part, Then},
    sources::Extent,
};

pub struct Incoming {
    connection: Connection,
    part: Part,
    /// What is yet to be read. It is emptied when the scheduler has no use for the rest.
    span: Range<u64>,
    pieces: VecDeque<(u64, Bytes)>,
    failure: Option<Error>,
    is_paused: bool,
    is_standby: bool,
}

/// The bytes that `part` holds of a blob of `size`.
pub fn span_of(part: &Part, size: u64) -> Range<u64> {
    match part.opened.extent {
        Extent::Span { start, end, .. } => start..end.unwrap_or(size).min(size).max(start),
        Extent::Multipart(_) => 0..0,
    }
}

impl Incoming {
    pub fn new(connection: Connection, part: Part, size: u64) -> Self {
        Self {
            connection,
            span: span_of(&part, size),
            part,
            pieces: VecDeque::new(),
            failure: None,
            is_paused: false,
            is_standby: false,
        }
    }

    /// The next piece and its offset. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Option<(u64, Bytes)> {
        while self.pieces.is_empty() && !self.span.is_empty() {
            let next = async {
                if self.is_paused {
                    self.connection.resumed().await;
                    self.is_paused = false;
                }
                self.part.next().await
            };
            match self.connection.unless_closed(next).await {
                Some(Ok(Some(chunk))) => self.take(&chunk),
                Some(ended) if !self.is_standby => {
                    let early = || {
                        Error::broken(format_args!("the {} ended its answer early", self.part.opened.from))
                    };
                    (self.failure, self.span) = (Some(ended.err().unwrap_or_else(early)), 0..0);
                }
                _ => self.span = 0..0,
            }
        }
        self.pieces.pop_front()
    }

    pub fn into_failure(self) -> Option<(Connection, Part, Error)> {
        Some((self.connection, self.part, self.failure?))
    }

    fn take(&mut self, chunk: &Bytes) {
        let (received, offset) =
            (self.connection.received(chunk.len(), self.part.opened.backlog.take()), self.span.start);
        for new in received.new {
            self.pieces.push_back((
                new.start,
                chunk.slice((new.start - offset) as usize..(new.end - offset) as usize),
            ));
        }
        (self.is_paused, self.is_standby) = (received.then == Then::Pause, received.is_standby);
        self.span.start =
            if received.then == Then::Close { self.span.end } else { offset + chunk.len() as u64 };
    }
}
