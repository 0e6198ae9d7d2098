//! The order of sources for one object. A source that fails or is outpaced is left for good, so all ranges move on together.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use nearpull_oci::{Accept, ByteRange};
use nearpull_upstream::{Attempt, Error};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Common, Priority, share::Share, slow_source::Watch};
use crate::{
    Counters, SourceKind, Stats,
    access::{Access, Grant, SendOptions},
    query::Query,
    sources::{Choice, Extent, Host, Miss, OpenRequest, Opened, Relay, Source},
    transfers::{Activity, Connections, Stage},
};

const SUSPECT_FOR: Duration = Duration::from_secs(3600);

pub struct Failover {
    query: Query,
    sources: Vec<Arc<dyn Source>>,
    /// One for each source.
    watches: Vec<Arc<Watch>>,
    choice: Choice,
    access: Arc<Access>,
    stats: Arc<Stats>,
    common: Arc<Common>,
    share: Share,
    transfer: Stage,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: usize,
    /// As the first source to answer stated it. Later answers must agree.
    size: Option<u64>,
    /// A peer has passed it on while downloading it.
    was_relayed: bool,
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
    watch: Arc<Watch>,
    long_silence: Duration,
    /// Since when the next bytes have been waited for. It outlasts a call that is cancelled.
    waiting: Option<Instant>,
}

impl Part {
    /// Whether a later source has proved faster.
    pub fn is_outpaced(&self) -> bool {
        self.watch.faster().is_some()
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let (bytes, since) = loop {
            if self.is_outpaced() {
                return Err(Error::broken(format_args!(
                    "the {} is slower than the next source",
                    self.opened.from
                )));
            }
            let since = *self.waiting.get_or_insert_with(Instant::now);
            let silence = timeout_at(since + self.long_silence, self.watch.trial_ended());
            tokio::select! {
                biased;
                bytes = self.opened.next() => break (bytes?, since),
                _ = silence, if self.watch.has_rivals() => {}
            }
            self.waiting = None;
            self.watch.note(&self.opened, 0, since.elapsed(), &self.counters);
        };
        self.waiting = None;
        if self.opened.replaced.swap(0, Relaxed) > 0 {
            self.counters.resumes.fetch_add(1, Relaxed);
            self.receiving.note_failure();
        }
        if let Some(bytes) = &bytes {
            self.watch.note(&self.opened, bytes.len(), since.elapsed(), &self.counters);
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
        common: Arc<Common>,
    ) -> Self {
        let transfer = stats.transfers().begin(&query.name.registry, query.digest());
        let sources: Vec<Arc<dyn Source>> = sources.into_iter().map(Arc::from).collect();
        let share = Share::new(common.bandwidth.clone(), Priority::of(query.caller.origin).precedence());
        let after = |index: usize| sources.iter().cloned().enumerate().skip(index + 1).collect();
        Self {
            query: query.clone(),
            watches: (0..sources.len())
                .map(|index| {
                    Watch::new(
                        sources[index].kind(),
                        after(index),
                        access.clone(),
                        common.verdicts.clone(),
                        share.clone(),
                    )
                })
                .collect(),
            sources,
            choice,
            access,
            stats,
            common,
            share,
            transfer,
            state: Mutex::default(),
        }
    }

    /// The kind and the host of the source that is asked next.
    pub fn current(&self) -> Option<(SourceKind, Host)> {
        let index = self.state.lock().current;
        self.sources.get(index).map(|source| (source.kind(), self.host_of(&**source)))
    }

    pub fn share(&self) -> &Share {
        &self.share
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
                    let watch = self.watches[index].clone();
                    return Ok(Part {
                        long_silence: watch.long_silence(&opened, host.long_silence),
                        opened: self.share.limit(kind, opened),
                        kind,
                        host,
                        source: index,
                        counters,
                        receiving,
                        watch,
                        waiting: None,
                    });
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
                        && !matches!(self.choice, Choice::NoPeers | Choice::Unpacked)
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
        let Some(source) = self.sources.get(part.source) else { return false };
        if let Some(faster) = part.watch.faster() {
            source.note_outpaced();
            return self.leave(faster - 1);
        }
        self.transfer.note_failure();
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
        self.common.suspects.insert(
            (self.query.name.registry.clone(), self.query.object.clone()),
            (),
            SUSPECT_FOR,
        );
        self.counters().mismatches.fetch_add(1, Relaxed);
        let mut used: Vec<usize> = self.state.lock().used.iter().map(|(index, _)| *index).collect();
        used.dedup();
        for source in used.into_iter().filter_map(|index| self.sources.get(index)) {
            source.note_mismatch(error, sent_all);
        }
    }

    /// The object has arrived whole and right.
    pub fn note_complete(&self) {
        self.common.suspects.remove(&(self.query.name.registry.clone(), self.query.object.clone()));
        let was_relayed = self.state.lock().was_relayed;
        self.sources.iter().for_each(|source| source.note_complete(was_relayed));
    }

    /// The same for an archive, which says nothing of what the other sources have.
    pub fn note_complete_at_peers(&self) {
        self.sources.iter().filter(|it| it.kind() == SourceKind::Peer).for_each(|it| it.note_complete(false));
    }

    pub fn note_connections(&self, connections: Option<Connections>) {
        self.transfer.note_connections(connections);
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
        let has_next = index + 1 < self.sources.len() && self.choice != Choice::Unpacked;
        let mut state = self.state.lock();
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
            state.was_relayed |= opened.relay != Relay::None;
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
