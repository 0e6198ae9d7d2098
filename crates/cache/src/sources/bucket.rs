//! The bucket. Like a mirror it is trusted with nothing: this node authorizes its own caller, and checks the digest.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture};
use nearpull_bucket::{Bucket, Content, Problem, Reading};
use nearpull_upstream::{Attempt, Backlog, Error, Upstream};
use tokio::time::Instant;

use super::{Extent, Host, Miss, OpenRequest, Opened, Relay, Source, UploadState, UploadStates};
use crate::{
    SourceKind,
    access::Mode,
    query::{Caller, Query},
};

/// How long pulls pass over a bucket that has failed, as they do a mirror.
const BACKOFF: Duration = Duration::from_secs(30);
/// The failures that one object puts up with where there is no other source.
const LAST_RESORT_FAILURES: u32 = 3;

/// The bucket, and what reading from it has shown that it lacks.
pub struct SharedBucket {
    pub bucket: Arc<Bucket>,
    pub upload_states: UploadStates,
}

impl SharedBucket {
    pub fn new(bucket: Arc<Bucket>) -> Arc<Self> {
        Arc::new(Self { bucket, upload_states: UploadStates::default() })
    }

    fn has_failed_within(&self, time: Duration) -> bool {
        self.bucket.health().failed_at.is_some_and(|failed| failed.elapsed() < time)
    }

    /// Whether a request has lately waited for it in vain. Other failures are quick, and cost a pull nothing.
    pub fn is_slow_within(&self, time: Duration) -> bool {
        self.has_failed_within(time)
            && self.bucket.health().reading.is_some_and(|it| it.problem == Problem::Slow)
    }

    /// Whether this is a pull of a private image, which this node would not have put there.
    pub fn excludes(&self, caller: &Caller, was_public: bool) -> bool {
        !self.bucket.takes_private() && (caller.credential.is_some() || caller.is_hint()) && !was_public
    }
}

pub struct BucketSource {
    shared: Arc<SharedBucket>,
    upstream: Arc<Upstream>,
    content: Content,
    was_asked: AtomicBool,
    failures: AtomicU32,
}

fn as_upstream(error: nearpull_bucket::Error) -> Error {
    let kind = match error.problem {
        Problem::Slow => Error::Timeout,
        Problem::Unreachable => Error::Unreachable,
        _ => Error::Broken,
    };
    kind(error.to_string().into())
}

impl BucketSource {
    pub fn new(shared: Arc<SharedBucket>, upstream: Arc<Upstream>, query: &Query) -> Self {
        Self { shared, upstream, content: query.content(), was_asked: false.into(), failures: 0.into() }
    }

    /// To pass over the bucket while the registry is down would turn one failed request into failed pulls.
    fn is_last_resort(&self) -> bool {
        self.upstream.mirrors.is_empty() && self.upstream.registry.health().problem().is_some()
    }

    fn note_damage(&self) {
        self.shared.bucket.note_damage(&self.content);
        self.shared.upload_states.note(&self.content, UploadState::Damaged);
    }

    /// Several ranges get the first. Their reader asks for each of the others by itself.
    async fn read(&self, wanted: &OpenRequest<'_>) -> Result<Option<Reading>, Error> {
        loop {
            match self.shared.bucket.open(&self.content, wanted.ranges.first().copied()).await {
                Err(error)
                    if error.problem == Problem::Failing
                        && self.note_failure(&as_upstream(error.clone())) => {}
                result => return result.map_err(as_upstream),
            }
        }
    }

    async fn fetch(&self, wanted: &OpenRequest<'_>) -> Result<Opened, Miss> {
        let Query { caller, name, .. } = wanted.query;
        if self.shared.excludes(caller, wanted.access.was_public(name).await) {
            return Err(Miss::Unavailable(Error::broken("the bucket takes no private image")));
        }
        // One connection too many is no reason to leave the bucket.
        let is_extra = wanted.options.attempt == Attempt::Optional && wanted.grant.is_some();
        let is_first = !self.was_asked.swap(true, Relaxed);
        // It is asked before the registry is, so that an object which it lacks costs the registry nothing.
        let reading = match is_first && self.shared.has_failed_within(BACKOFF) && !self.is_last_resort() {
            true => Err(Error::broken("the bucket has just failed")),
            false => self.read(wanted).await,
        };
        let Reading { span, size, media_type, body } = match reading {
            Ok(Some(reading)) => reading,
            Err(error) if is_extra => return Err(Miss::Final(error)),
            miss => {
                if is_first && wanted.ranges.is_empty() {
                    self.shared.upload_states.note(&self.content, UploadState::Missing);
                }
                return Err(Miss::Unavailable(
                    miss.err().unwrap_or_else(|| Error::broken("the bucket lacks it")),
                ));
            }
        };
        let opened = Opened {
            grant: wanted.authorize(Mode::Records(&[], wanted.options)).await?,
            from: self.kind().as_str().into(),
            extent: Extent::Span { start: span.start, end: Some(span.end), size: Some(size) },
            media_type,
            backlog: Backlog::default(),
            relay: Relay::None,
            least_share: None,
            expansion: None,
            replaced: Arc::default(),
            body: body.map_err(as_upstream).boxed(),
        };
        opened.if_covered().inspect_err(|_| self.note_damage()).map_err(Miss::Unavailable)
    }
}

impl Source for BucketSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Bucket
    }

    fn host(&self) -> Host {
        Host::new(self.shared.bucket.url(), self.upstream.registry.tuning())
    }

    fn open<'a>(&'a self, wanted: &'a OpenRequest<'a>) -> BoxFuture<'a, Result<Opened, Miss>> {
        self.fetch(wanted).boxed()
    }

    fn note_failure(&self, error: &Error) -> bool {
        !matches!(error, Error::WrongContent(_))
            && self.is_last_resort()
            && self.failures.fetch_add(1, Relaxed) < LAST_RESORT_FAILURES
    }

    fn note_mismatch(&self, _: &Error, _: bool) {
        self.note_damage();
    }

    /// Only peers come before the bucket.
    fn note_complete(&self, was_relayed: bool) {
        if !self.was_asked.load(Relaxed) {
            self.shared
                .upload_states
                .note(&self.content, UploadState::FromPeer { came: Instant::now(), was_relayed });
        }
    }
}
