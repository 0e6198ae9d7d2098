use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use nearpull_oci::{ContentRange, Digest, ErrorBody};
use tokio::{sync::SemaphorePermit, time::timeout};

use crate::{Backlog, Challenge, Error, Refusal, Url, error::with_causes};

const ERROR_BODY: usize = 64 << 10;
/// An error's status is the answer, so its body is not waited for long.
const ERROR_BODY_WAIT: Duration = Duration::from_millis(500);

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Where it came from, after redirects.
    pub url: Url,
    pub was_redirected: bool,
    pub backlog: Backlog,
    pub(crate) body: Incoming,
    pub(crate) stall_timeout: Duration,
    /// Its permit to use a connection with large buffers.
    pub(crate) _room: Option<SemaphorePermit<'static>>,
}

impl Response {
    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn length(&self) -> Option<u64> {
        self.header(header::CONTENT_LENGTH)?.parse().ok()
    }

    pub fn content_type(&self) -> Option<&str> {
        self.header(header::CONTENT_TYPE)
    }

    pub fn content_range(&self) -> Option<ContentRange> {
        ContentRange::parse(self.header(header::CONTENT_RANGE)?)
    }

    pub fn digest(&self) -> Option<Digest> {
        self.header("docker-content-digest")?.parse().ok()
    }

    /// Reads a header such as `ratelimit-limit: 100;w=21600`.
    pub(crate) fn quota(&self, name: &str) -> Option<u64> {
        self.header(name)?.split(';').next()?.trim().parse().ok()
    }

    pub(crate) fn quota_left(&self) -> Option<u64> {
        self.quota("ratelimit-remaining")
    }

    /// Whether its headers are those of a sign-in page or a status message. Some registries label blobs so too.
    pub fn looks_like_page(&self) -> bool {
        let is_text = |it: &str| it.starts_with("text/html") || it.starts_with("application/json");
        self.status == StatusCode::OK && self.digest().is_none() && self.content_type().is_some_and(is_text)
    }

    /// The next piece of the body, which is never empty.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            let frame = timeout(self.stall_timeout, self.body.frame()).await;
            let Some(frame) = frame.map_err(|_| Error::timeout(&self.url, self.stall_timeout))? else {
                return Ok(None);
            };
            let cut = |error| {
                Error::broken(format_args!("{} cut its answer short: {}", self.url, with_causes(&error)))
            };
            if let Some(bytes) = frame.map_err(cut)?.into_data().ok().filter(|bytes| !bytes.is_empty()) {
                return Ok(Some(bytes));
            }
        }
    }

    pub async fn bytes(&mut self, limit: usize) -> Result<Bytes, Error> {
        let mut all = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if all.len() + chunk.len() > limit {
                return Err(Error::broken(format_args!(
                    "{} sent more than the limit of {limit} bytes",
                    self.url
                )));
            }
            all.extend_from_slice(&chunk);
        }
        all.shrink_to_fit();
        Ok(all.into())
    }

    /// Reads a body that does not matter much, which also lets the connection be used again.
    pub async fn drain(&mut self) -> Bytes {
        timeout(ERROR_BODY_WAIT, self.bytes(ERROR_BODY)).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// What an error status means. Only the server that was asked, `home`, can refuse.
    pub(crate) async fn into_error(mut self, home: &Url) -> Error {
        let (server, status) = (self.url.to_string().into(), self.status);
        let body = ErrorBody::parse(&self.drain().await);
        let is_refusal = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        if is_refusal && self.url.same_origin(home) {
            Refusal { server, status, challenge: Challenge::of(&self.headers), body }.into()
        } else if is_refusal || !(status.is_client_error() || status.is_server_error()) {
            Error::broken(format_args!("{server} answered {status}"))
        } else {
            let may_ask_to_wait =
                matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
            Error::Status {
                server,
                status,
                body,
                retry_after: self.retry_after().filter(|_| may_ask_to_wait),
                is_quota_spent: status == StatusCode::TOO_MANY_REQUESTS && self.quota_left() == Some(0),
            }
        }
    }

    fn retry_after(&self) -> Option<Duration> {
        let text = self.header(header::RETRY_AFTER)?;
        let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        text.parse().ok().map(Duration::from_secs).or_else(until).filter(|wait| !wait.is_zero())
    }
}
