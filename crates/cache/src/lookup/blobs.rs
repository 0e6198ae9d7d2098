//! A request for a blob: a hit, a running download, a new one, or a stream of its own.

use std::{ops::Range, sync::Arc, time::Duration};

use nearpull_oci::ByteRange;
use nearpull_store::{Blob, Room, Store};
use nearpull_upstream::{Error, Refusal, Request, Tuning, Upstreams};
use tokio::time::{Instant, timeout};

use super::{
    BlobAnswer, BlobBody, BlobContent, ReadAhead,
    body::{Fallback, answer::select, pass_through::PassThroughs},
};
use crate::{
    Outcome,
    access::{Access, Authorities, Grant, Mode},
    budget::Budget,
    download::{Download, DownloadHandle, Downloads, Permit, Purpose, Reader, Start, State, WindowReader},
    fetch::{Demand, Fetcher, Priority},
    query::Query,
};

/// A range that starts further than this beyond what a download has is fetched by itself.
const NEAR: u64 = 8 << 20;
/// A blob up to this size is verified before its response begins, so that a wrong one is an error status.
const VERIFIED_FIRST: u64 = 16 << 10;
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How long a blob that no client waits for may queue behind pulls.
pub const LONGEST_QUEUE: Duration = Duration::from_secs(600);

/// How much the caller of `query` wants the whole blob.
fn demand_of(query: &Query) -> Demand {
    Demand { priority: Priority::of(query.caller.origin), until: u64::MAX }
}

pub struct Blobs {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    access: Arc<Access>,
    authorities: Arc<Authorities>,
    fetcher: Arc<Fetcher>,
    downloads: Arc<Downloads>,
    read_ahead: Arc<ReadAhead>,
    streams: PassThroughs,
}

impl BlobAnswer {
    fn new(outcome: Outcome, size: u64, ranges: &[ByteRange], body: impl Fn(Range<u64>) -> BlobBody) -> Self {
        let content = match select(ranges, size) {
            None => BlobContent::Whole(body(0..size)),
            Some(spans) => {
                BlobContent::Ranges(spans.into_iter().map(|span| (span.clone(), body(span))).collect())
            }
        };
        Self { outcome, size: Some(size), content }
    }

    pub(crate) fn stored(blob: Arc<Blob>, ranges: &[ByteRange], fallback: Option<Fallback>) -> Self {
        Self::new(Outcome::Hit, blob.size(), ranges, |span| {
            BlobBody::of_file(blob.clone(), span, None, fallback.clone())
        })
    }

    /// Follows a running download. `None` unless `grant` is good for it, and it still has the bytes.
    pub(crate) fn following(
        outcome: Outcome,
        download: &Arc<Download>,
        grant: &Grant,
        ranges: &[ByteRange],
        fallback: Option<&PassThroughs>,
    ) -> Option<Self> {
        let target = download.target().filter(|_| grant.query().key() == download.query.key())?;
        let is_starters = target.is_size_claimed && *grant.query() == download.query;
        if !is_starters && !grant.covers(target.size) {
            return None;
        }
        let reader = || Reader::new(download.want(demand_of(grant.query())));
        let fallback = fallback.map(|it| Arc::new((grant.clone(), it.clone())));
        if let Some(file) = target.file.as_ref().filter(|_| !download.is_through_window()) {
            let body = |span| BlobBody::of_file(file.clone(), span, Some(reader()), fallback.clone());
            return Some(Self::new(outcome, target.size, ranges, body));
        }
        let body = |span: Range<u64>| {
            WindowReader::new(reader(), span.start).map(|reader| BlobBody::of_window(span, reader, fallback))
        };
        let content = match select(ranges, target.size).as_deref() {
            None => BlobContent::Whole(body(0..target.size)?),
            Some([span]) => BlobContent::Ranges(vec![(span.clone(), body(span.clone())?)]),
            // The reader of a later range would hold the window while an earlier one is sent.
            Some(_) => return None,
        };
        Some(Self { outcome: Outcome::Passed, size: Some(target.size), content })
    }
}

impl Blobs {
    pub fn new(
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        access: Arc<Access>,
        authorities: Arc<Authorities>,
        fetcher: Arc<Fetcher>,
        downloads: Arc<Downloads>,
        read_ahead: Arc<ReadAhead>,
    ) -> Self {
        let streams = PassThroughs::new(fetcher.clone(), upstreams.clone());
        Self { store, upstreams, access, authorities, fetcher, downloads, read_ahead, streams }
    }

    pub async fn get(&self, query: &Query, ranges: &[ByteRange]) -> Result<BlobAnswer, Error> {
        self.challenge_first(query).await?;
        // A ranged read is a lazy snapshotter's or a resume, and says nothing of what comes next.
        let (claimed_size, client_guard) = match ranges {
            [] => self.read_ahead.note_request(query).unzip(),
            _ => (None, None),
        };
        let budget = self.budget(query);
        let mut answer = budget
            .within(
                &query.name.registry,
                self.find(query, ranges, (claimed_size, Purpose::Read(Some(Room::Cache))), Some(&budget)),
            )
            .await?;
        if let BlobContent::Whole(body) = &mut answer.content {
            body.attach(client_guard);
        }
        Ok(answer)
    }

    /// The same for a blob that no client waits for. It may queue for long, and sets off no read-ahead.
    pub async fn get_in_background(
        &self,
        query: &Query,
        claimed_size: u64,
        purpose: Purpose,
    ) -> Result<BlobAnswer, Error> {
        let find = self.find(query, &[], (Some(claimed_size), purpose), None);
        timeout(2 * LONGEST_QUEUE, find).await.unwrap_or(Err(Error::Busy))
    }

    /// With no `client`, each step that asks a server gets a budget of its own.
    async fn find(
        &self,
        query: &Query,
        ranges: &[ByteRange],
        (claimed_size, purpose): (Option<u64>, Purpose),
        client: Option<&Budget>,
    ) -> Result<BlobAnswer, Error> {
        // It goes round again only after another request's download has come or gone.
        loop {
            let (looked, budget) = (Instant::now(), self.budget_of(client, query));
            let answer = if let Some(download) = self.downloads.get(&query.key()) {
                Box::pin(self.join((query, purpose), ranges, download.want(demand_of(query)), false, client))
                    .await?
            } else if let Some((blob, grant)) = self.stored(query, &budget).await? {
                Some(BlobAnswer::stored(blob, ranges, Some(Arc::new((grant, self.streams.clone())))))
            } else if ranges.is_empty() {
                Box::pin(self.start((query, purpose), claimed_size, looked, client)).await?
            } else {
                Some(Box::pin(self.pass_through(query, ranges, &budget)).await?)
            };
            if let Some(answer) = answer {
                return Ok(answer);
            }
        }
    }

    /// For a HEAD, which starts no download.
    pub async fn size(&self, query: &Query) -> Result<(Outcome, Option<u64>), Error> {
        self.challenge_first(query).await?;
        let budget = self.budget(query);
        let size = async {
            if let Some((blob, _)) = self.stored(query, &budget).await? {
                return Ok((Outcome::Hit, Some(blob.size())));
            }
            let probe = |options| self.access.authorize(query, Mode::Probe(options));
            Ok((Outcome::Passed, self.fetcher.retrying(&query.name, &budget, probe).await?.size()))
        };
        budget.within(&query.name.registry, size).await
    }

    /// The stored blob, for a caller who may read it under that name.
    pub async fn stored(&self, query: &Query, budget: &Budget) -> Result<Option<(Arc<Blob>, Grant)>, Error> {
        // For a miss, the download's own request does the asking.
        if !self.store.has_blob(&query.key()).await {
            return Ok(None);
        }
        let grant = self.authorize(query, &[], budget).await?;
        Ok(grant.stored_blob(&self.store).await.map(|blob| (blob, grant)))
    }

    fn tuning(&self, query: &Query) -> Tuning {
        self.upstreams.settings().of(&query.name.registry).tuning
    }

    pub fn budget(&self, query: &Query) -> Budget {
        self.fetcher.blob_budget(&query.name, &self.tuning(query))
    }

    fn budget_of(&self, client: Option<&Budget>, query: &Query) -> Budget {
        client.cloned().unwrap_or_else(|| self.budget(query))
    }

    async fn challenge_first(&self, query: &Query) -> Result<(), Error> {
        let request = || Request::blob(&query.name.repository, query.digest(), &[ByteRange::of(0..1)]);
        self.authorities.challenge_first(&query.caller, &query.name, request).await
    }

    async fn authorize(&self, query: &Query, earlier: &[Grant], budget: &Budget) -> Result<Grant, Error> {
        let authorize = |options| self.access.authorize(query, Mode::Records(earlier, options));
        self.fetcher.retrying(&query.name, budget, authorize).await
    }

    async fn permit(&self, query: &Query) -> Result<Permit, Error> {
        // It ends a little before the request's own deadline, which would blame the registry.
        self.downloads.permit(query.caller.origin, self.tuning(query).answer_timeout.mul_f64(0.95)).await
    }

    async fn pass_through(
        &self,
        query: &Query,
        ranges: &[ByteRange],
        budget: &Budget,
    ) -> Result<BlobAnswer, Error> {
        self.streams.open(query, ranges, self.permit(query).await?, budget).await
    }

    async fn start(
        &self,
        (query, purpose): (&Query, Purpose),
        claimed_size: Option<u64>,
        looked: Instant,
        client: Option<&Budget>,
    ) -> Result<Option<BlobAnswer>, Error> {
        let permit = match client {
            Some(_) => self.permit(query).await?,
            None => self.downloads.permit(query.caller.origin, LONGEST_QUEUE).await?,
        };
        let (demand, tuning, budget) = (demand_of(query), self.tuning(query), client.cloned());
        let start =
            Start { query: query.clone(), purpose, demand, claimed_size, tuning, budget, looked, permit };
        let Some(handle) = self.downloads.start(start) else { return Ok(None) };
        self.join((query, purpose), &[], handle, true, client).await
    }

    /// `None` if the download has ended in a way that says nothing about this request.
    async fn join(
        &self,
        (query, purpose): (&Query, Purpose),
        ranges: &[ByteRange],
        handle: DownloadHandle,
        is_starter: bool,
        client: Option<&Budget>,
    ) -> Result<Option<BlobAnswer>, Error> {
        let download = handle.download().clone();
        let mut state = download.opened().await;
        let is_small = download.target().is_some_and(|target| target.size <= VERIFIED_FIRST);
        if is_small && download.query == *query {
            state = download.wait_for(|state| !matches!(state, State::Running { .. })).await;
        }
        let budget = &self.budget_of(client, query);
        let target = match (state, download.target()) {
            // A download that is read can do without the disk.
            (State::Uncached, _)
                if matches!((download.purpose, purpose), (Purpose::Store(_), Purpose::Read(_))) =>
            {
                return Ok(None);
            }
            (State::Uncached, _) => {
                return match download.take_unread(query) {
                    Some((sources, part)) => {
                        self.streams.answer(sources, part, ranges, self.permit(query).await?).await
                    }
                    None => self.pass_through(query, ranges, budget).await,
                }
                .map(Some);
            }
            // The same request has just been made. Another's failure says nothing about this one.
            (State::Failed { error, .. }, _) if download.query == *query => return Err(error),
            (State::Failed { .. } | State::Abandoned, _) | (_, None) => return Ok(None),
            (_, Some(target)) => target,
        };

        if download.is_through_window() && matches!(purpose, Purpose::Store(_)) {
            drop(handle);
            while timeout(LOOK_EVERY, self.downloads.ended(&download)).await.is_err() {
                download.end_if_unwanted();
            }
            return Ok(None);
        }
        let grants = download.grants();
        let grant = match grants.iter().find(|grant| is_starter && grant.query() == query) {
            Some(own) => own.clone(),
            None => self
                .authorize(query, &grants, budget)
                .await
                .map_err(|error| ask_for_new_token(query, &download, error))?,
        };
        let readable = download.state().readable();
        let is_near = |span: &Range<u64>| span.start <= readable.saturating_add(NEAR);
        let outcome = match is_starter {
            true => Outcome::Stored(target.source),
            false if readable >= target.size => Outcome::Hit,
            false => Outcome::Collapsed,
        };
        let following = BlobAnswer::following(outcome, &download, &grant, ranges, Some(&self.streams));
        if following.is_some() {
            download.adopt(&grant);
            if matches!(download.state(), State::Verified) {
                self.access.confirm(&grant, target.size).await;
            }
        }
        match following.filter(|_| select(ranges, target.size).iter().flatten().all(is_near)) {
            Some(answer) => Ok(Some(answer)),
            None => {
                drop(handle);
                // Its window has moved on. One that nobody reads any more makes way for a new one.
                if ranges.is_empty()
                    && download.is_through_window()
                    && download.end_if_unwanted()
                    && timeout(LOOK_EVERY, self.downloads.ended(&download)).await.is_ok()
                {
                    return Ok(None);
                }
                self.pass_through(query, ranges, budget).await.map(Some)
            }
        }
    }
}

/// A download that has outlived its caller's token waits for a new one. Without `error="invalid_token"` in the
/// challenge, containerd would present the same one again.
fn ask_for_new_token(query: &Query, download: &Download, error: Error) -> Error {
    match error {
        Error::Refused(refusal) if query.caller.credential.is_some() && download.grants().is_empty() => {
            let challenge = refusal.challenge.as_ref().map(|challenge| challenge.with_invalid_token());
            Refusal { challenge, ..(*refusal).clone() }.into()
        }
        error => error,
    }
}
