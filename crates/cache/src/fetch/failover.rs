//! The order of sources for one object. A source that fails is left for good, so all ranges move on together.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use nearpull_oci::{Accept, ByteRange};
use nearpull_upstream::{Attempt, Error};
use parking_lot::Mutex;

use super::Suspects;
use crate::{
    Counters, SourceKind, Stats,
    access::{Access, Grant, SendOptions},
    query::Query,
    sources::{Choice, Extent, Host, Miss, OpenRequest, Opened, Source},
    transfers::{Activity, Stage},
};

const SUSPECT_FOR: Duration = Duration::from_secs(3600);

pub struct Failover {
    query: Query,
    sources: Vec<Box<dyn Source>>,
    choice: Choice,
    access: Arc<Access>,
    stats: Arc<Stats>,
    suspects: Arc<Suspects>,
    transfer: Stage,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: usize,
    /// As the first source to answer stated it. Later answers must agree.
    size: Option<u64>,
    /// All that have answered, by index and by name, to be blamed if the digest is wrong.
    used: Vec<(usize, String)>,
}

/// One source's answer, which counts its bytes as they are read.
pub struct Part {
    pub opened: Opened,
    pub kind: SourceKind,
    pub host: Host,
    source: usize,
    counters: Arc<Counters>,
    receiving: Stage,
}

impl Part {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let bytes = self.opened.next().await?;
        if let Some(bytes) = &bytes {
            self.counters.add_fetched(self.kind, bytes.len());
            self.receiving.note_bytes(self.kind, bytes.len());
        }
        Ok(bytes)
    }
}

impl Failover {
    pub(super) fn new(
        query: &Query,
        sources: Vec<Box<dyn Source>>,
        choice: Choice,
        access: Arc<Access>,
        stats: Arc<Stats>,
        suspects: Arc<Suspects>,
    ) -> Self {
        let transfer = stats.transfers().begin(&query.name.registry, query.digest());
        Self {
            query: query.clone(),
            sources,
            choice,
            access,
            stats,
            suspects,
            transfer,
            state: Mutex::default(),
        }
    }

    /// The kind and the host of the source that is asked next.
    pub fn current(&self) -> Option<(SourceKind, Host)> {
        let index = self.state.lock().current;
        self.sources.get(index).map(|source| (source.kind(), self.host_of(&**source)))
    }

    /// Whether there is any source but the registry.
    pub fn has_several(&self) -> bool {
        self.sources.len() > 1
    }

    pub fn counters(&self) -> Arc<Counters> {
        self.stats.of(&self.query.name.registry)
    }

    /// Opens the object at the first source that will answer. `query` may be of a later caller than the first.
    pub async fn open(
        &self,
        query: &Query,
        grant: Option<&Grant>,
        (ranges, accept): (&[ByteRange], &Accept),
        options: SendOptions,
    ) -> Result<Part, Error> {
        let mut wanted = OpenRequest { access: &self.access, query, grant, ranges, accept, options };
        let _asking = self.transfer.enter(Activity::Asking);
        loop {
            let index = self.state.lock().current;
            let source = self.sources.get(index).ok_or_else(|| Error::broken("no source is left"))?;
            let opened = source.open(&wanted).await.and_then(|opened| self.check(index, opened));
            match opened {
                Ok(opened) => {
                    let (kind, host) = (source.kind(), self.host_of(&**source));
                    let (counters, receiving) = (self.counters(), self.transfer.enter(Activity::Receiving));
                    return Ok(Part { opened, kind, host, source: index, counters, receiving });
                }
                Err(Miss::Unavailable(_)) if self.leave(index) => {}
                // A server that mishandles ranges may still send the whole.
                Err(Miss::Final(Error::WrongRange(_)))
                    if !wanted.ranges.is_empty() && options.attempt != Attempt::Optional =>
                {
                    wanted.ranges = &[];
                }
                Err(miss) => {
                    let error = miss.into_error();
                    // What is not kept is retried by `Fetcher::retrying`, which counts for itself.
                    if error.is_retryable()
                        && options.attempt != Attempt::Optional
                        && self.choice != Choice::NoPeers
                    {
                        self.transfer.note_failure();
                    }
                    return Err(error);
                }
            }
        }
    }

    /// An answer has broken off or made no sense. Returns whether another server is next, so that trying again is
    /// no retry.
    pub fn note_failure(&self, part: &Part, error: &Error) -> bool {
        self.transfer.note_failure();
        let Some(source) = self.sources.get(part.source) else { return false };
        if !source.note_failure(error) {
            self.leave(part.source);
        }
        part.source + 1 < self.sources.len()
    }

    /// The whole did not match its digest. If several servers sent parts, there is no telling which was wrong.
    pub fn note_mismatch(&self, error: &Error) {
        let has_one_sender = self.state.lock().used.len() == 1;
        self.blame(error, has_one_sender);
    }

    fn blame(&self, error: &Error, sent_all: bool) {
        self.suspects.insert((self.query.name.registry.clone(), self.query.object.clone()), (), SUSPECT_FOR);
        self.counters().mismatches.fetch_add(1, Relaxed);
        let mut used: Vec<usize> = self.state.lock().used.iter().map(|(index, _)| *index).collect();
        used.dedup();
        for source in used.into_iter().filter_map(|index| self.sources.get(index)) {
            source.note_mismatch(error, sent_all);
        }
    }

    /// The object has arrived whole and right.
    pub fn note_complete(&self) {
        self.suspects.remove(&(self.query.name.registry.clone(), self.query.object.clone()));
        self.sources.iter().for_each(|source| source.note_complete());
    }

    /// For the log.
    pub fn describe_used(&self) -> String {
        self.state.lock().used.iter().map(|(_, name)| name.as_str()).collect::<Vec<_>>().join("+")
    }

    fn host_of(&self, source: &dyn Source) -> Host {
        match self.choice {
            // What spoilt the last try may have been the handling of ranges.
            Choice::RegistryOnly => Host { connections_per_blob: 1, ..source.host() },
            _ => source.host(),
        }
    }

    /// Returns whether there is a source after it.
    fn leave(&self, index: usize) -> bool {
        let (mut state, has_next) = (self.state.lock(), index + 1 < self.sources.len());
        if has_next {
            state.current = state.current.max(index + 1);
        }
        has_next
    }

    fn check(&self, index: usize, opened: Opened) -> Result<Opened, Miss> {
        let (digest, size) =
            (self.query.digest(), opened.extent.size().filter(|_| !self.query.is_manifest()));
        let mut state = self.state.lock();
        // A response of no bytes is complete with its headers, so it is verified here.
        let is_wrong = size.is_some_and(|size| {
            (size == 0 && !digest.matches(b"")) || state.size.is_some_and(|it| it != size)
        });
        if !is_wrong {
            state.size = state.size.or(size);
            if !state.used.iter().any(|(_, name)| *name == opened.from)
                && !matches!(opened.extent, Extent::Multipart(_))
            {
                state.used.push((index, opened.from.clone()));
            }
            return Ok(opened);
        }
        let error =
            Error::WrongContent(format!("the {} gives another size for {digest}", opened.from).into());
        let has_used_others = state.used.iter().any(|(used, _)| *used != index);
        drop(state);
        // Where the registry disagrees with an earlier source, what that one sent is not used.
        if has_used_others && index + 1 == self.sources.len() {
            self.blame(&error, false);
        }
        Err(Miss::Unavailable(error))
    }
}

#[cfg(test)]
mod tests;
