use std::{collections::VecDeque, path::Path};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use nearpull_oci::Digest;
use nearpull_store::{Amount, Store};
use nearpull_upstream::Upstreams;
use tokio::time::Instant;

use super::*;
use crate::{
    access::{self, Mode},
    query::{Caller, Origin},
};

/// What a scripted source does with a request.
#[derive(Clone)]
enum Reply {
    Size(u64),
    Unavailable,
    Final(Error),
}

type Log = Arc<Mutex<Vec<String>>>;

/// It answers as its script says, and repeats the last reply.
struct Scripted {
    kind: SourceKind,
    script: Mutex<VecDeque<Reply>>,
    log: Log,
}

impl Source for Scripted {
    fn kind(&self) -> SourceKind {
        self.kind
    }

    fn host(&self) -> Host {
        Host {
            name: self.kind.as_str().into(),
            extra_connections: 32,
            connections_per_blob: 16,
            long_silence: Duration::from_secs(1),
        }
    }

    fn open<'a>(&'a self, wanted: &'a OpenRequest<'a>) -> BoxFuture<'a, Result<Opened, Miss>> {
        self.log.lock().push(format!(
            "{}{}",
            self.kind.as_str(),
            if wanted.ranges.is_empty() { "" } else { " range" }
        ));
        let mut script = self.script.lock();
        let reply = if script.len() > 1 { script.pop_front() } else { script.front().cloned() };
        let opened = match reply.unwrap() {
            Reply::Unavailable => Err(Miss::Unavailable(Error::broken("down"))),
            Reply::Final(error) => Err(Miss::Final(error)),
            Reply::Size(size) => Ok(Opened {
                grant: wanted.grant.unwrap().clone(),
                from: self.kind.as_str().into(),
                extent: Extent::Span { start: 0, end: Some(size), size: Some(size) },
                media_type: None,
                relay: crate::sources::Relay::None,
                least_share: None,
                expansion: None,
                replaced: Arc::default(),
                backlog: Default::default(),
                body: stream::empty().boxed(),
            }),
        };
        std::future::ready(opened).boxed()
    }

    fn note_failure(&self, _: &Error) -> bool {
        self.kind == SourceKind::Registry
    }

    fn note_mismatch(&self, _: &Error, sent_all: bool) {
        self.log.lock().push(format!(
            "{} {}",
            if sent_all { "convict" } else { "blame" },
            self.kind.as_str()
        ));
    }
}

struct Scene {
    failover: Failover,
    grant: Grant,
    log: Log,
}

impl Scene {
    async fn new(peer: &[Reply], mirror: &[Reply], registry: &[Reply]) -> Self {
        // Nothing can be stored there, and nothing needs to be.
        let dir = Path::new("/dev/null/cache").into();
        let store = Store::open(nearpull_store::Settings {
            dir,
            max_size: Amount::Bytes(0),
            min_free: Amount::Bytes(0),
            kept: Default::default(),
        });
        let (store, upstreams) = (Arc::new(store.unwrap()), Upstreams::new(Default::default()));
        let records = access::Records::new(store.clone(), Default::default(), Vec::new());
        let ttls = access::Ttls { public: SUSPECT_FOR, credential: SUSPECT_FOR };
        let recorder = Arc::new(access::Recorder::new(ttls, store.clone(), records.clone()));
        let authorities = Arc::new(access::Authorities::new(upstreams.clone(), recorder.clone()));
        let access = Arc::new(Access::new(true, store, upstreams, records, recorder, authorities));
        let name = "registry.example/app".parse().unwrap();
        let query = Query::blob(&Caller::anonymous(Origin::Peer), &name, &Digest::sha256(b"layer"));
        let grant = access.authorize(&query, Mode::Offline(&[])).await.unwrap();

        let log = Log::default();
        let scripts =
            [(SourceKind::Peer, peer), (SourceKind::Mirror, mirror), (SourceKind::Registry, registry)];
        let sources = scripts.map(|(kind, script)| {
            Box::new(Scripted { kind, script: Mutex::new(script.to_vec().into()), log: log.clone() })
                as Box<dyn Source>
        });
        let failover =
            Failover::new(&query, sources.into(), Choice::All, access, Arc::default(), Common::new(None));
        Self { failover, grant, log }
    }

    async fn open(&self, ranges: &[ByteRange]) -> Result<Part, Error> {
        let options = SendOptions { attempt: Attempt::First, deadline: Instant::now() };
        self.failover
            .open(self.grant.query(), Some(&self.grant), (ranges, &Accept::anything()), options)
            .await
    }

    fn asked(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock())
    }
}

#[tokio::test]
async fn sources_are_tried_in_order_and_one_that_failed_is_left_for_good() {
    let scene = Scene::new(&[Reply::Unavailable], &[Reply::Size(5)], &[Reply::Size(5)]).await;
    let part = scene.open(&[]).await.unwrap();
    scene.open(&[]).await.unwrap();
    assert_eq!(scene.asked(), ["peer", "mirror", "mirror"]);

    assert!(scene.failover.note_failure(&part, &Error::broken("cut")));
    let part = scene.open(&[]).await.unwrap();
    assert!(!scene.failover.note_failure(&part, &Error::broken("cut")), "nothing comes after the registry");
    scene.open(&[]).await.unwrap();
    assert_eq!(scene.asked(), ["registry", "registry"]);
}

#[tokio::test]
async fn a_refusal_of_the_caller_is_not_taken_to_the_next_source() {
    let scene =
        Scene::new(&[Reply::Final(Error::Forbidden("no".into()))], &[Reply::Size(5)], &[Reply::Size(5)])
            .await;
    assert!(matches!(scene.open(&[]).await, Err(Error::Forbidden(_))));
    assert_eq!(scene.asked(), ["peer"]);
}

#[tokio::test]
async fn a_source_that_states_another_size_is_passed_over_unless_it_is_the_registry() {
    let scene = Scene::new(&[Reply::Size(5), Reply::Unavailable], &[Reply::Size(6)], &[Reply::Size(7)]).await;
    scene.open(&[]).await.unwrap();
    assert!(matches!(scene.open(&[]).await, Err(Error::WrongContent(_))));
    assert_eq!(scene.asked(), ["peer", "peer", "mirror", "registry", "blame peer"]);
}

#[tokio::test]
async fn a_registry_that_answers_with_the_wrong_range_is_asked_for_the_whole() {
    let wrong = Reply::Final(Error::WrongRange("wrong".into()));
    let scene = Scene::new(&[Reply::Unavailable], &[Reply::Unavailable], &[wrong, Reply::Size(5)]).await;
    scene.open(&[ByteRange::From(1)]).await.unwrap();
    assert_eq!(scene.asked(), ["peer range", "mirror range", "registry range", "registry"]);
}

#[tokio::test]
async fn a_source_is_convicted_of_a_wrong_digest_only_if_it_sent_every_byte() {
    let wrong = Error::WrongContent("wrong".into());
    let alone = Scene::new(&[Reply::Size(5)], &[], &[]).await;
    alone.open(&[]).await.unwrap();
    alone.failover.note_mismatch(&wrong);
    assert_eq!(alone.asked(), ["peer", "convict peer"]);

    let both = Scene::new(&[Reply::Size(5), Reply::Unavailable], &[Reply::Size(5)], &[]).await;
    both.open(&[]).await.unwrap();
    both.open(&[]).await.unwrap();
    both.failover.note_mismatch(&wrong);
    assert_eq!(both.asked(), ["peer", "peer", "mirror", "blame peer", "blame mirror"]);
}
