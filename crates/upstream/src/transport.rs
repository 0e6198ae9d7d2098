//! One HTTP exchange, redirects included.
//!
//! It uses hyper's own client, since reqwest would normalize signed URLs and cannot limit a connection's read buffer.

use std::{error::Error as _, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};
use http_body_util::Full;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use tokio::sync::Semaphore;

use crate::{
    Attempt, Error, Response, Tuning, Url,
    connect::{Connect, Connector},
    error::with_causes,
    health::{HostHealth, Route},
};

const MOST_REDIRECTS: usize = 10;
/// How much a connection reads at a time. A download holds several such buffers, so past the first few dozen
/// responses at once a smaller size is used. By then the CPU is the limit anyway.
const READ_BUFFER: usize = 64 << 10;
const LEAN_READ_BUFFER: usize = 16 << 10;
static ROOMY_RESPONSES: Semaphore = Semaphore::const_new(32);
/// Below the minute after which many load balancers drop an idle connection in silence.
const KEEP_IDLE: Duration = Duration::from_secs(20);
const USER_AGENT: HeaderValue = HeaderValue::from_static(concat!("nearpull/", env!("CARGO_PKG_VERSION")));

#[derive(Clone)]
pub struct Exchange {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    /// Headers for `audience` only. Once a redirect has left that origin they are never sent again.
    pub secrets: HeaderMap,
    pub audience: Url,
    pub body: Bytes,
    pub attempt: Attempt,
}

impl Exchange {
    pub fn new(method: Method, url: Url) -> Self {
        let (headers, secrets) = Default::default();
        Self {
            method,
            audience: url.clone(),
            url,
            headers,
            secrets,
            body: Bytes::new(),
            attempt: Attempt::First,
        }
    }
}

/// HTTP/1.1 only: HTTP/2 would put parallel ranges on one connection, and so under one connection's limits.
pub struct Transport {
    roomy: Client<Connect, Full<Bytes>>,
    lean: Client<Connect, Full<Bytes>>,
    connector: Arc<Connector>,
    presents_certificate: bool,
    health: Arc<HostHealth>,
    tuning: Tuning,
    user_agent: HeaderValue,
}

impl Transport {
    pub fn new(
        connector: Connector,
        presents_certificate: bool,
        health: Arc<HostHealth>,
        tuning: Tuning,
        user_agent: Option<HeaderValue>,
    ) -> Self {
        let connector = Arc::new(connector);
        let client = |read_buffer| {
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(KEEP_IDLE)
                .pool_max_idle_per_host(tuning.connections)
                .http1_max_buf_size(read_buffer)
                .build(Connect(connector.clone()))
        };
        Self {
            roomy: client(READ_BUFFER),
            lean: client(LEAN_READ_BUFFER),
            connector,
            presents_certificate,
            health,
            tuning,
            user_agent: user_agent.unwrap_or(USER_AGENT),
        }
    }

    /// The caller sets the deadline.
    pub async fn send(&self, mut exchange: Exchange) -> Result<Response, Error> {
        for hop in 0..=MOST_REDIRECTS {
            if !exchange.url.same_origin(&exchange.audience) {
                exchange.secrets.clear();
            }
            let mut response = self.hedged(&exchange).await?;
            response.was_redirected = hop > 0;
            let is_redirect = matches!(response.status.as_u16(), 301 | 302 | 303 | 307 | 308);
            // A body is a login, which goes nowhere but to the realm.
            if !is_redirect || !exchange.body.is_empty() {
                return Ok(response);
            }
            let location =
                response.headers.get(header::LOCATION).map(|it| String::from_utf8_lossy(it.as_bytes()));
            let target = location.and_then(|location| exchange.url.join(&location));
            exchange.url = target
                .ok_or_else(|| Error::broken(format_args!("{} redirected to no valid URL", response.url)))?;
            response.drain().await;
        }
        Err(Error::broken(format_args!("{} redirected more than {MOST_REDIRECTS} times", exchange.audience)))
    }

    /// Silence may be a dead connection or a slow server, so the request is repeated but not given up.
    async fn hedged(&self, exchange: &Exchange) -> Result<Response, Error> {
        let again = async {
            tokio::time::sleep(self.tuning.stall_timeout.min(self.tuning.answer_timeout / 2)).await;
            match self.once(exchange).await {
                Err(_) => std::future::pending().await,
                response => response,
            }
        };
        tokio::select! {
            response = self.once(exchange) => response,
            response = again => response,
        }
    }

    pub async fn once(&self, exchange: &Exchange) -> Result<Response, Error> {
        let url = &exchange.url;
        self.connector.check_name(url)?;
        if exchange.attempt == Attempt::First {
            self.health.check_reachable(&self.route(url))?;
        }
        let mut request = http::Request::new(Full::new(exchange.body.clone()));
        *request.method_mut() = exchange.method.clone();
        *request.uri_mut() = url.uri().clone();
        let headers = request.headers_mut();
        headers.insert(header::USER_AGENT, self.user_agent.clone());
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.extend(exchange.secrets.clone());
        headers.extend(exchange.headers.clone());
        // For HTTPS the proxy's login goes with the CONNECT instead.
        if let Some(login) = self
            .connector
            .proxies
            .intercept(url)
            .filter(|_| !url.is_tls())
            .as_ref()
            .and_then(|p| p.basic_auth())
        {
            headers.insert(header::PROXY_AUTHORIZATION, login.clone());
        }

        let room = ROOMY_RESPONSES.try_acquire().ok();
        let client = if room.is_some() { &self.roomy } else { &self.lean };
        let (head, body) =
            client.request(request).await.map_err(|error| self.explain(exchange, &error))?.into_parts();
        let stall_timeout = self.tuning.stall_timeout;
        Ok(Response {
            backlog: head.extensions.get().cloned().unwrap_or_default(),
            status: head.status,
            headers: head.headers,
            url: url.clone(),
            was_redirected: false,
            body,
            stall_timeout,
            _room: room,
        })
    }

    fn route(&self, url: &Url) -> Route {
        (url.to_string(), self.presents_certificate)
    }

    fn explain(&self, exchange: &Exchange, error: &hyper_util::client::legacy::Error) -> Error {
        let Some(error) = error.source().and_then(|cause| cause.downcast_ref::<Error>()) else {
            return Error::broken(format_args!(
                "the connection to {} failed: {}",
                exchange.url,
                with_causes(error)
            ));
        };
        // A transfer's extra connection may fail where its first one works.
        if matches!(error, Error::Unreachable(_)) && exchange.attempt == Attempt::First {
            self.health.note_unreachable(self.route(&exchange.url), &self.connector, &exchange.url, error);
        }
        error.clone()
    }
}
