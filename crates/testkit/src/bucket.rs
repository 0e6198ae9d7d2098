//! An S3 server in memory, with one bucket, for faults that a real one will not show on demand.

mod s3;

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr, TcpStream},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{Blob, Gate, Headers, Port, eventually, listener::Listener};

/// Where [`crate::Setup::bucket`] has nearpull write. The keys that tests see are below it.
const PREFIX: &str = "cluster/v1/";

pub struct Bucket {
    port: Port,
    listener: Mutex<Option<Listener>>,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Debug)]
pub struct BucketRequest {
    pub method: String,
    /// For a listing, its prefix.
    pub key: String,
    pub query: HashMap<String, String>,
    pub headers: Headers,
}

#[derive(Clone)]
pub enum BucketFault {
    /// A status, and S3's code for it.
    Error(u16, &'static str),
    /// The request takes effect only once the gate is open.
    Hold(Gate),
    /// The connection is closed after so many bytes of the body.
    CutAfter(usize),
    /// The body pauses at the gate after so many bytes.
    StallAfter(usize, Gate),
    /// The body goes at so many bytes a second.
    Rate(u64),
}

type Script = Arc<dyn Fn(&BucketRequest) -> Option<BucketFault> + Send + Sync>;

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Object>,
    /// The parts of each multipart upload.
    unfinished: HashMap<String, BTreeMap<u32, Bytes>>,
    requests: Vec<BucketRequest>,
    /// Bytes of bodies, by key.
    sent: HashMap<String, u64>,
    /// Bytes of blobs.
    received: u64,
    script: Option<Script>,
    next_id: u64,
}

#[derive(Clone)]
struct Object {
    bytes: Bytes,
    media_type: String,
    modified: SystemTime,
}

impl BucketRequest {
    /// Whether it has that method, and `text` in its key.
    pub fn is(&self, method: &str, text: &str) -> bool {
        self.method == method && self.key.contains(text)
    }

    /// Whether it has that method, and is for the bytes of `blob`.
    pub fn is_for(&self, method: &str, blob: &Blob) -> bool {
        self.method == method && is_content(&self.key, blob)
    }
}

fn is_content(key: &str, blob: &Blob) -> bool {
    (key.starts_with("blobs/") || key.starts_with("manifests/"))
        && key.ends_with(&blob.digest().replace(':', "-"))
}

impl Bucket {
    pub const KEY_ID: &str = "nearpull-test";
    pub const SECRET: &str = "secret-of-the-bucket";

    pub fn start() -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST.into())
    }

    pub fn start_on(ip: IpAddr) -> Self {
        let bucket = Self { port: Port::reserve_on(ip), listener: Mutex::default(), state: Arc::default() };
        bucket.resume();
        bucket
    }

    pub fn url(&self) -> String {
        self.port.url()
    }

    /// Closes the port and every connection. The objects stay.
    pub fn stop(&self) {
        *self.listener.lock() = None;
    }

    pub fn resume(&self) {
        let state = self.state.clone();
        let serve = move |stream: &TcpStream| drop(s3::converse(&state, stream));
        *self.listener.lock() = Some(Listener::start(&self.port, serve));
    }

    /// Has `script` choose the fault of each request from now on.
    pub fn script(&self, script: impl Fn(&BucketRequest) -> Option<BucketFault> + Send + Sync + 'static) {
        self.state.lock().script = Some(Arc::new(script));
    }

    pub fn behave(&self) {
        self.state.lock().script = None;
    }

    /// The keys that start with `directory`.
    pub fn keys(&self, directory: &str) -> Vec<String> {
        let state = self.state.lock();
        let keys = state.objects.keys().filter_map(|key| key.strip_prefix(PREFIX));
        keys.filter(|key| key.starts_with(directory)).map(Into::into).collect()
    }

    pub fn get(&self, key: &str) -> Option<Bytes> {
        Some(self.state.lock().objects.get(&format!("{PREFIX}{key}"))?.bytes.clone())
    }

    pub fn put(&self, key: &str, bytes: impl Into<Bytes>) {
        self.put_as(key, "a/b", bytes);
    }

    pub fn put_as(&self, key: &str, media_type: &str, bytes: impl Into<Bytes>) {
        let object =
            Object { bytes: bytes.into(), media_type: media_type.into(), modified: SystemTime::now() };
        self.state.lock().objects.insert(format!("{PREFIX}{key}"), object);
    }

    pub fn delete(&self, key: &str) {
        self.state.lock().objects.remove(&format!("{PREFIX}{key}")).unwrap();
    }

    /// The key of the bytes of a blob or a manifest.
    pub fn key_of(&self, blob: &Blob) -> Option<String> {
        self.keys("").into_iter().find(|key| is_content(key, blob))
    }

    /// Whether it has those very bytes.
    pub fn has(&self, blob: &Blob) -> bool {
        let bytes = self.key_of(blob).and_then(|key| self.get(&key));
        bytes.is_some_and(|bytes| bytes.len() as u64 == blob.size() && blob.has(0, &bytes))
    }

    /// Whether a tag of `REGISTRY/REPOSITORY` is on record as meaning `digest`.
    pub fn has_tag(&self, name: &str, tag: &str, digest: &str) -> bool {
        let records = self.keys(&format!("confirmed/{name}/_tags/{tag}/")).into_iter();
        records.filter_map(|key| self.get(&key)).any(|json| String::from_utf8_lossy(&json).contains(digest))
    }

    /// A tag is the last thing that an upload writes.
    #[track_caller]
    pub fn wait_for_tag(&self, name: &str, tag: &str, digest: &str) {
        eventually(&format!("{name}:{tag} is in the bucket"), || self.has_tag(name, tag, digest));
    }

    /// Makes every object older by `age`.
    pub fn age(&self, age: Duration) {
        self.state.lock().objects.values_mut().for_each(|object| object.modified -= age);
    }

    /// Multipart uploads that were neither completed nor aborted.
    pub fn unfinished_uploads(&self) -> usize {
        self.state.lock().unfinished.len()
    }

    pub fn requests(&self) -> Vec<BucketRequest> {
        self.state.lock().requests.clone()
    }

    pub fn count(&self, is_it: impl Fn(&BucketRequest) -> bool) -> usize {
        self.requests().iter().filter(|request| is_it(request)).count()
    }

    /// The bytes of blobs that it has sent.
    pub fn bytes_sent(&self) -> u64 {
        self.state.lock().sent.iter().filter(|(key, _)| key.starts_with("blobs/")).map(|it| it.1).sum()
    }

    /// The bytes of blobs that it has been sent.
    pub fn bytes_received(&self) -> u64 {
        self.state.lock().received
    }

    /// Forgets the requests and the bytes so far.
    pub fn forget(&self) {
        let mut state = self.state.lock();
        state.requests.clear();
        state.sent.clear();
        state.received = 0;
    }
}
