//! One server of the pull API.

mod auth;
mod redirect;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use nearpull_oci::{Registry, Repository, Resource};
use tokio::time::{Instant, timeout_at};

use crate::{
    Attempt, BaseUrl, Challenge, Error, ExpiringMap, Identity, RateLimit, Request, Response, SingleFlight,
    Tuning, Url,
    connect::Connector,
    credentials::Keyring,
    health::HostHealth,
    lockout::Lockout,
    throttle::Throttle,
    transport::{Exchange, Transport},
};

const FOREIGN_TOKENS: usize = 256;

/// All that tells one endpoint from another.
pub(crate) struct Parts {
    pub base: BaseUrl,
    pub ns: Option<Registry>,
    pub tuning: Tuning,
    /// There is no other source to turn to, so a request may wait for longer than `answer_timeout`.
    pub is_last_resort: bool,
    pub connector: Connector,
    /// The same with the node's client certificate, if it has one.
    pub cert_connector: Option<Connector>,
    pub auth_headers: HeaderMap,
    pub keyring: Option<Keyring>,
}

pub struct Endpoint {
    base: BaseUrl,
    ns: Option<Registry>,
    tuning: Tuning,
    is_last_resort: bool,
    transport: Transport,
    cert_transport: Option<Transport>,
    auth_headers: HeaderMap,
    keyring: Option<Keyring>,
    tokens: SingleFlight<(Identity, Repository), auth::Token>,
    /// For the registries that this one redirects to, by origin.
    foreign_tokens: ExpiringMap<(String, Repository), HeaderValue>,
    /// The challenge at `/v2/`, with and without the node's client auth.
    pings: SingleFlight<bool, Option<Challenge>>,
    lockout: Lockout,
    throttle: Throttle,
    health: Arc<HostHealth>,
}

impl Endpoint {
    pub(crate) fn new(parts: Parts) -> Arc<Self> {
        let Parts { base, ns, tuning, is_last_resort, connector, cert_connector, mut auth_headers, keyring } =
            parts;
        // Some front ends filter on this header. It says nothing of who is asking, so every request carries it.
        let user_agent = auth_headers.remove(header::USER_AGENT);
        let health = Arc::<HostHealth>::default();
        let transport = |connector, presents_certificate| {
            Transport::new(connector, presents_certificate, health.clone(), tuning, user_agent.clone())
        };
        Arc::new(Self {
            base,
            ns,
            tuning,
            is_last_resort,
            transport: transport(connector, false),
            cert_transport: cert_connector.map(|connector| transport(connector, true)),
            auth_headers,
            keyring,
            tokens: SingleFlight::default(),
            foreign_tokens: ExpiringMap::new(FOREIGN_TOKENS),
            pings: SingleFlight::default(),
            lockout: Lockout::new(),
            throttle: Throttle::new(),
            health,
        })
    }

    pub fn base(&self) -> &BaseUrl {
        &self.base
    }

    pub fn origin(&self) -> &Url {
        &self.base.origin
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    pub fn health(&self) -> &Arc<HostHealth> {
        &self.health
    }

    pub fn rate_limit(&self) -> Option<RateLimit> {
        self.throttle.rate_limit()
    }

    /// Whether the node has a client certificate or extra headers for this server.
    pub fn has_client_auth(&self) -> bool {
        self.cert_transport.is_some() || !self.auth_headers.is_empty()
    }

    /// Sends `request`, logging in as needed. The response is a 2xx, or a 416, which tells a blob's size.
    pub fn send<'a>(
        self: &'a Arc<Self>,
        request: &'a Request,
        identity: &'a Identity,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(async move {
            if request.attempt == Attempt::First {
                self.throttle.check(identity, request)?;
            }
            let (started, usual) = (Instant::now(), Instant::now() + self.tuning.answer_timeout);
            let deadline =
                request.deadline.map_or(usual, |it| if self.is_last_resort { it } else { it.min(usual) });
            let result = timeout_at(deadline, Box::pin(self.authorized(request, identity))).await;
            let result = result.unwrap_or_else(|_| Err(Error::timeout(self.origin(), started.elapsed())));
            self.throttle.note_result(identity, request, result.as_ref().err());
            if request.attempt != Attempt::Optional {
                self.health.note_result(&request.repository, result.as_ref().err());
            }
            // There is nowhere else to turn, and a direct client would wait.
            let patience = if self.is_last_resort {
                self.tuning.layer_timeout.max(self.tuning.stall_timeout)
            } else {
                self.tuning.stall_timeout
            };
            result.map(|response| Response { stall_timeout: patience, ..response })
        })
    }

    /// The size of the blob that `response` is about: from its headers, else from a HEAD. A refusal of that says
    /// nothing about access, since some registries refuse every HEAD of a blob.
    pub async fn blob_size(
        self: &Arc<Self>,
        get: &Request,
        identity: &Identity,
        response: &Response,
    ) -> Option<u64> {
        if response.status != StatusCode::OK {
            return response.content_range().map(|range| range.size);
        } else if response.length().is_some() || !matches!(get.resource, Resource::Blob(_)) {
            return response.length();
        }
        let head = Request { method: Method::HEAD, headers: HeaderMap::new(), shortcut: None, ..get.clone() };
        self.send(&head, identity).await.ok()?.length()
    }

    fn transport(&self, identity: &Identity) -> &Transport {
        self.cert_transport.as_ref().filter(|_| identity.uses_client_auth()).unwrap_or(&self.transport)
    }

    fn auth_headers(&self, identity: &Identity) -> HeaderMap {
        if identity.uses_client_auth() { self.auth_headers.clone() } else { HeaderMap::new() }
    }

    fn url(&self, request: &Request) -> Result<Url, Error> {
        let ns = self.ns.iter().map(|ns| {
            form_urlencoded::Serializer::new(String::new()).append_pair("ns", ns.as_str()).finish()
        });
        let query: Vec<String> = ns.chain([request.query.clone()]).filter(|part| !part.is_empty()).collect();
        let mark = if query.is_empty() { "" } else { "?" };
        let url = format!("{}{}{mark}{}", self.base, request.path(), query.join("&"));
        Url::parse(&url).ok_or_else(|| Error::broken("the request makes no valid URL"))
    }

    /// One try, with the `Authorization` given.
    async fn exchange(
        &self,
        request: &Request,
        identity: &Identity,
        login: Option<&HeaderValue>,
    ) -> Result<Response, Error> {
        let mut exchange = Exchange::new(request.method.clone(), self.url(request)?);
        (exchange.headers, exchange.attempt) = (request.headers.clone(), request.attempt);
        exchange.secrets = self.auth_headers(identity);
        if let Some(login) = login {
            exchange.secrets.insert(header::AUTHORIZATION, login.clone());
        }
        let transport = self.transport(identity);
        if let Some(url) = request.shortcut.clone()
            && let Ok(mut response) = transport.send(Exchange { url, ..exchange.clone() }).await
        {
            if response.status.is_success() {
                return Ok(Response { was_redirected: true, ..response });
            } else if response.status == StatusCode::TOO_MANY_REQUESTS {
                return Err(response.into_error(self.origin()).await);
            }
            response.drain().await;
        }
        let mut response =
            self.answer_foreign_challenge(request, transport.send(exchange.clone()).await?).await?;
        // Some servers refuse any `Range`, with one of these. The whole blob is then the best answer to be had.
        if matches!(response.status.as_u16(), 400 | 403 | 501)
            && request.attempt != Attempt::Optional
            && exchange.headers.remove(header::RANGE).is_some()
        {
            response.drain().await;
            let whole = Request { headers: exchange.headers.clone(), ..request.clone() };
            response = self.answer_foreign_challenge(&whole, transport.send(exchange.clone()).await?).await?;
        }
        // containers/image never sends a HEAD, so a registry works for it whatever it makes of one.
        if matches!(response.status.as_u16(), 400 | 403 | 406)
            && request.method == Method::HEAD
            && matches!(request.resource, Resource::Manifest(_))
        {
            let get = Request { method: Method::GET, ..request.clone() };
            exchange.method = Method::GET;
            response = self.answer_foreign_challenge(&get, transport.send(exchange).await?).await?;
        }
        self.throttle.note_response(&response);
        let is_html = response.content_type().is_some_and(|it| it.starts_with("text/html"));
        if response.status.is_success() && is_html && !matches!(request.resource, Resource::Blob(_)) {
            return Err(Error::wrong_content(&response.url));
        }
        let tells_size =
            response.status == StatusCode::RANGE_NOT_SATISFIABLE && request.method == Method::GET;
        if response.status.is_success() || tells_size {
            Ok(response)
        } else {
            Err(response.into_error(self.origin()).await)
        }
    }
}
