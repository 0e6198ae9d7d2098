use std::{sync::Arc, time::Duration};

use crate::{Blob, Gate, Kind, Reply, Request};

/// Which requests a fault or a look at the log concerns.
#[derive(Clone, Debug, Default)]
pub struct When {
    kinds: Vec<Kind>,
    method: Option<&'static str>,
    text: String,
}

impl When {
    pub fn any() -> Self {
        Self::default()
    }

    pub fn kind(kind: Kind) -> Self {
        Self { kinds: vec![kind], ..Self::default() }
    }

    pub fn tokens() -> Self {
        Self::kind(Kind::Token)
    }

    pub fn manifests() -> Self {
        Self::kind(Kind::Manifest)
    }

    /// At the registry or its CDN.
    pub fn blobs() -> Self {
        Self { kinds: vec![Kind::Blob, Kind::Cdn], ..Self::default() }
    }

    pub fn blob(blob: &Blob) -> Self {
        Self::blobs().naming(blob.digest())
    }

    /// Only those with this in their path or query.
    pub fn naming(self, text: &str) -> Self {
        Self { text: text.into(), ..self }
    }

    pub fn method(self, method: &'static str) -> Self {
        Self { method: Some(method), ..self }
    }

    pub(super) fn matches(&self, request: &Request) -> bool {
        (self.kinds.is_empty() || self.kinds.contains(&request.kind()))
            && self.method.is_none_or(|method| method == request.method)
            && request.target.contains(&self.text)
    }
}

type Edit = dyn Fn(&Request, Reply) -> Reply + Send + Sync;
type Choice = dyn Fn(&Request, &Reply) -> Option<Fault> + Send + Sync;

/// Offsets are the blob's own, so a fault strikes the same byte however the download is split into ranges.
#[derive(Clone)]
pub enum Fault {
    /// Sends nothing, and keeps the connection open.
    Hang,
    /// Closes the connection with no answer.
    Close,
    /// Answers once the gate opens.
    Hold(Gate),
    /// Answers after this long.
    Delay(Duration),
    /// Sends the headers at once, and the body after this long.
    LateBody(Duration),
    /// Answers 200 with the whole blob.
    IgnoreRange,
    /// Sends no byte from this offset on until the gate opens.
    HoldAt(u64, Gate),
    CutAt(u64),
    /// Goes silent, and keeps the connection open.
    StallAt(u64),
    /// Sends a few bytes a second from this offset on, so that no stall timeout fires.
    TrickleAt(u64),
    FlipAt(u64),
    /// Cuts a response after this many bytes of its body.
    CutAfter(u64),
    /// Sends a response at this many bytes a second.
    Throttle(u64),
    Edit(Arc<Edit>),
    Choose(Arc<Choice>),
}

impl Fault {
    /// An error page that is not JSON, as load balancers send.
    pub fn status(status: u16) -> Self {
        Self::reply(Reply::new(status, "<html>no</html>").header("content-type", "text/html"))
    }

    pub fn reply(reply: Reply) -> Self {
        Self::edit(move |_, _| reply.clone())
    }

    /// Changes the reply that would have been sent.
    pub fn edit(edit: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Self {
        Self::Edit(Arc::new(edit))
    }

    /// Picks a fault, or none, for each request.
    pub fn choose(choice: impl Fn(&Request, &Reply) -> Option<Self> + Send + Sync + 'static) -> Self {
        Self::Choose(Arc::new(choice))
    }

    pub(super) fn reaches(&self, request: &Request, reply: &Reply) -> bool {
        let has_content = request.method == "GET" && matches!(reply.status, 200 | 206);
        match self {
            Self::CutAt(at) | Self::StallAt(at) | Self::TrickleAt(at) | Self::FlipAt(at) => {
                has_content && reply.range.contains(at)
            }
            Self::HoldAt(at, _) => has_content && reply.range.end > *at,
            Self::CutAfter(count) => has_content && reply.range.end - reply.range.start > *count,
            _ => true,
        }
    }
}
