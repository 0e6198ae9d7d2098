//! SendOptions a request on a caller's behalf to a server that may decide access, and choosing the identity it goes as.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::{Method, StatusCode, header};
use nearpull_oci::{Accept, Name, Reference, Resource};
use nearpull_policy::{RecordKey, Status};
use nearpull_upstream::{
    Attempt, Credential, Endpoint, Error, ExpiringMap, Identity, Mirror, Refusal, Request, Response,
    SingleFlight, Upstream, Upstreams,
};
use tokio::time::{Instant, timeout};

use super::{
    errors::status_of, evidence::Requester, logins::Holder, mirror_backoff::MirrorBackoff, quota,
    recorder::Recorder,
};
use crate::query::{Caller, Origin, Prefetch, Rights};

/// How long a credential helper may hold up a public image, and a caller who may have a login of its own.
const LOGIN_FOR_QUOTA: Duration = Duration::from_secs(1);
const LOGIN_FOR_ACCESS: Duration = Duration::from_secs(5);
/// How long after its last answer a registry counts as being in the middle of a pull.
const PULL_LASTS: Duration = Duration::from_secs(300);
const REMEMBERED: usize = 1024;

/// A server whose answers decide who may read.
#[derive(Clone, Copy)]
pub enum Authority<'a> {
    /// One with `resolve` set, which stands in for the registry.
    Mirror(&'a Mirror),
    Registry(&'a Arc<Endpoint>),
}

impl<'a> Authority<'a> {
    /// In the order in which they are asked.
    pub fn all(upstream: &'a Upstream) -> Vec<Self> {
        let mirrors =
            upstream.mirrors.iter().filter(|mirror| mirror.resolves).map(|mirror| Self::Mirror(mirror));
        mirrors.chain([Self::Registry(&upstream.registry)]).collect()
    }

    pub fn server(self) -> &'a Arc<Endpoint> {
        let (Self::Mirror(Mirror { endpoint: server, .. }) | Self::Registry(server)) = self;
        server
    }
}

pub struct Answer {
    pub response: Response,
    pub requester: Requester,
}

pub struct Authorities {
    upstreams: Arc<Upstreams>,
    recorder: Arc<Recorder>,
    mirrors: MirrorBackoff,
    /// Whether the node's client auth is too little to open a repository.
    needs_login: SingleFlight<Name, bool>,
    answered: ExpiringMap<Name, ()>,
}

/// One request on its way through the identities.
struct Negotiation<'a> {
    authorities: &'a Authorities,
    server: &'a Arc<Endpoint>,
    caller: &'a Caller,
    name: &'a Name,
    request: &'a Request,
}

impl Authorities {
    pub fn new(upstreams: Arc<Upstreams>, recorder: Arc<Recorder>) -> Self {
        Self {
            upstreams,
            recorder,
            mirrors: MirrorBackoff::new(),
            needs_login: SingleFlight::default(),
            answered: ExpiringMap::new(REMEMBERED),
        }
    }

    pub async fn upstream(&self, name: &Name) -> Result<Arc<Upstream>, Error> {
        self.upstreams.get(&name.registry).await
    }

    pub fn mirrors(&self) -> &MirrorBackoff {
        &self.mirrors
    }

    /// Whether the node's identity may open private content to this caller.
    pub fn may_use_node(&self, caller: &Caller, name: &Name) -> bool {
        match caller.origin {
            Origin::Operator | Origin::Prefetch(Prefetch { rights: Rights::Identity, .. }) => true,
            Origin::Node | Origin::Prefetch(Prefetch { rights: Rights::AnyPod, .. }) => {
                self.upstreams.settings().of(&name.registry).share_private.contains(name)
            }
            Origin::Remote | Origin::Pod | Origin::Peer | Origin::Prefetch(_) => false,
        }
    }

    /// Whether the registry has answered for this repository just now, and so is at worst slow.
    pub fn has_answered(&self, name: &Name) -> bool {
        self.answered.contains(name)
    }

    /// Sends `request` with the least identity that the server accepts and that `caller` is entitled to.
    pub fn send<'a>(
        &'a self,
        authority: Authority<'a>,
        caller: &'a Caller,
        name: &'a Name,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Answer, Error>> {
        Box::pin(async move {
            if caller.is_hint() {
                return Err(Error::Forbidden("no peer and no bucket offers it".into()));
            } else if let Authority::Registry(registry) = authority {
                quota::check(&self.upstreams, registry, caller, name, request)?;
            }
            let ask = |server| Negotiation { authorities: self, server, caller, name, request };
            let answer = match (authority, &caller.credential) {
                (Authority::Mirror(mirror), _) => ask(&mirror.endpoint).of_mirror().await,
                (Authority::Registry(server), Some(credential)) => {
                    ask(server).with_credential(credential).await
                }
                (Authority::Registry(server), None) => ask(server).without_credential().await,
            };
            answer.inspect(|_| self.answered.insert(name.clone(), (), PULL_LASTS))
        })
    }

    /// The error that must end the request, if `mirror` has failed it and the runtime might have fared better there.
    pub fn step_aside(
        &self,
        mirror: &Mirror,
        caller: &Caller,
        request: &Request,
        error: &Error,
    ) -> Option<Error> {
        let was_challenged = mirror.endpoint.has_challenged(&request.repository);
        let decision =
            caller.has_fallback.then(|| mirror.step_aside_after(&request.resource, error, was_challenged));
        decision.flatten().map(Error::SteppedAside)
    }

    /// With `challenge_first`, turns a caller without a credential away with the registry's challenge. If the
    /// registry gives none just now, the caller could get no token either, and is let on.
    pub async fn challenge_first(
        &self,
        caller: &Caller,
        name: &Name,
        request: impl FnOnce() -> Request,
    ) -> Result<(), Error> {
        let settings = self.upstreams.settings().of(&name.registry);
        let has_no_credential_to_bring = matches!(caller.origin, Origin::Operator | Origin::Prefetch(_));
        if !settings.challenge_first || caller.credential.is_some() || has_no_credential_to_bring {
            return Ok(());
        }
        let challenge = async { self.upstream(name).await.ok()?.registry.challenge(&request()).await };
        let challenge = timeout(settings.tuning.stale_after, Box::pin(challenge)).await;
        challenge.ok().flatten().map_or(Ok(()), |refusal| Err(Error::Refused(refusal)))
    }
}

impl Negotiation<'_> {
    fn may_use_node(&self) -> bool {
        self.authorities.may_use_node(self.caller, self.name)
    }

    async fn send_as(&self, identity: Identity, request: &Request) -> Result<Answer, Error> {
        let asked = Instant::now();
        let response = self.server.send(request, &identity).await?;
        Ok(Answer { response, requester: Requester::new(self.caller, self.name, identity, asked) })
    }

    /// Asks the registry. Its refusal ends what the identity was trusted with.
    async fn ask_as(&self, identity: Identity) -> Result<Answer, Error> {
        let answer = self.send_as(identity.clone(), self.request).await;
        if let Err(error) = &answer
            && self.request.attempt != Attempt::Optional
        {
            let recorder = &self.authorities.recorder;
            // Some registries answer a HEAD with 404, and then serve the GET.
            let is_final = status_of(error) == Some(Status::Refused) || self.request.method == Method::GET;
            if let Some(key) = self.record_key().filter(|_| is_final) {
                Box::pin(recorder.note_denial(self.name, &key, error, &identity)).await;
            }
            if matches!(error, Error::Refused(_)) {
                Box::pin(recorder.note_refusal(self.name, &identity)).await;
                self.record_key()
                    .into_iter()
                    .for_each(|key| recorder.verifiers().note(&identity, self.name, key, false));
            }
        }
        answer
    }

    fn record_key(&self) -> Option<RecordKey> {
        match self.request.resource.clone() {
            Resource::Manifest(Reference::Tag(tag)) => {
                let accept = self.request.headers.get(header::ACCEPT).and_then(|line| line.to_str().ok());
                Some(RecordKey::tag(&tag, &Accept::from_headers(accept)))
            }
            Resource::Manifest(Reference::Digest(digest)) => Some(RecordKey::Manifest(digest)),
            Resource::Blob(digest) => Some(RecordKey::Blob(digest)),
            Resource::Tags | Resource::Referrers(_) => None,
        }
    }

    /// A mirror never gets a caller's credential.
    async fn of_mirror(&self) -> Result<Answer, Error> {
        let error = match self.send_as(Identity::Anonymous, self.request).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        let wants_identity = self.server.has_client_auth() || matches!(error, Error::Refused(_));
        if wants_identity && self.may_use_node() {
            self.send_as(Identity::Node, self.request).await
        } else {
            Err(error)
        }
    }

    async fn with_credential(&self, credential: &Credential) -> Result<Answer, Error> {
        let has_client_auth = self.server.has_client_auth();
        let with_client_auth = has_client_auth && self.needs_login().await?;
        match self.ask_as(Identity::Caller { credential: credential.clone(), with_client_auth }).await {
            // A caller with a useless login is no worse off than one with none.
            Err(_) if has_client_auth && !with_client_auth && self.may_use_node() => {
                self.ask_as(Identity::Node).await
            }
            answer => answer,
        }
    }

    /// A caller's credential may go with the node's client auth only where that alone is refused. Otherwise any
    /// made-up credential would be accepted.
    async fn needs_login(&self) -> Result<bool, Error> {
        let (server, lifetime) = (self.server.clone(), self.authorities.recorder.ttls().credential);
        let request = Request { shortcut: None, ..self.request.clone() };
        let ask = || async move {
            match server.send(&request, &Identity::ClientAuth).await {
                Ok(_) => Ok((false, lifetime)),
                Err(Error::Refused(_)) => Ok((true, lifetime)),
                Err(error) => Err(error),
            }
        };
        self.authorities.needs_login.get(self.name.clone(), ask).await
    }

    async fn without_credential(&self) -> Result<Answer, Error> {
        let recorder = &self.authorities.recorder;
        let was_public = recorder.was_public(self.name).await;
        if was_public && let Some(answer) = self.on_the_nodes_quota().await {
            return Ok(answer);
        }
        // The node's identity is on record only after the anonymous one was refused, so that need not be tried again.
        let mut as_node = None;
        if !was_public
            && self.request.method == Method::GET
            && self.may_use_node()
            && recorder.is_accepted(Holder::Node, self.name)
        {
            match self.ask_as(Identity::Node).await {
                Err(refusal @ Error::Refused(_)) => as_node = Some(Err(refusal)),
                answer => return answer,
            }
        }

        // A server that wants a client certificate or a header says so in all sorts of ways.
        let may_want_client_auth = self.server.has_client_auth() && !was_public;
        let error = match self.ask_as(Identity::Anonymous).await {
            Ok(answer) if may_want_client_auth && self.is_page(&answer.response) => {
                Error::wrong_content(&answer.response.url)
            }
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        // Some registries hide private repositories behind 404.
        let may_be_hidden = !was_public && error.status() == Some(StatusCode::NOT_FOUND);
        let is_refusal = matches!(error, Error::Refused(_));
        if !(is_refusal || may_want_client_auth || may_be_hidden) {
            return Err(error);
        }

        if as_node.is_none() && self.may_use_node() && self.has_node_identity().await {
            as_node = Some(self.ask_as(Identity::Node).await);
        }
        match as_node {
            // The caller may have a login of its own, and needs a challenge to present it.
            Some(Err(Error::Refused(own))) if own.challenge.is_none() && is_refusal => Err(error),
            Some(answer) => answer,
            None if is_refusal => Err(error),
            None if may_want_client_auth => Err(self.explain_client_auth(error).await),
            None => Err(self.challenge_for_hidden(error).await),
        }
    }

    fn is_page(&self, response: &Response) -> bool {
        response.looks_like_page()
            && matches!(self.request.resource, Resource::Manifest(_) | Resource::Blob(_))
    }

    async fn has_node_identity(&self) -> bool {
        let timeout_after = (self.caller.origin != Origin::Operator).then_some(LOGIN_FOR_ACCESS);
        self.server.has_client_auth() || self.server.has_login(&self.name.repository, timeout_after).await
    }

    /// A manifest download counts against a quota, so it is made with the node's login where there is one. A HEAD is
    /// free, and shows first that anyone could have had this very manifest.
    async fn on_the_nodes_quota(&self) -> Option<Answer> {
        let Resource::Manifest(Reference::Digest(digest)) = &self.request.resource else { return None };
        if self.request.method != Method::GET
            || self.caller.is_guess()
            || !self.server.has_login(&self.name.repository, Some(LOGIN_FOR_QUOTA)).await
        {
            return None;
        }
        let head = Request { method: Method::HEAD, ..self.request.clone() };
        let head = self.send_as(Identity::Anonymous, &head).await.ok()?;
        head.response.digest().filter(|named| named == digest)?;
        let response = self.server.send(self.request, &Identity::Node).await.ok()?;
        Some(Answer { response, requester: head.requester })
    }

    async fn explain_client_auth(&self, anonymous: Error) -> Error {
        match self.server.send(self.request, &Identity::ClientAuth).await {
            Err(challenge @ Error::Refused(_)) => challenge,
            Err(_) => anonymous,
            Ok(_) => {
                let advice =
                    "opens only to the node's certificate or headers; share_private lets callers use them";
                Error::Forbidden(format!("{} {advice}", self.name.registry).into())
            }
        }
    }

    /// Only a challenge makes the runtime bring the pod's secret, which it would have shown the registry unasked.
    async fn challenge_for_hidden(&self, missing: Error) -> Error {
        let is_final = self.request.method == Method::GET && self.caller.has_fallback;
        let Error::Status { server, body, .. } = &missing else { return missing };
        let challenge =
            if is_final { self.server.known_challenge(&self.name.repository).await } else { None };
        let (server, body) = (server.clone(), body.clone());
        challenge.map_or(missing, |challenge| {
            Refusal { server, status: StatusCode::UNAUTHORIZED, challenge: Some(challenge), body }.into()
        })
    }
}
