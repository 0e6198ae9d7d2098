use std::{fmt, sync::Arc, time::Duration};

use http::StatusCode;
use nearpull_oci::ErrorBody;

use crate::{Challenge, StepAside};

/// Why a request brought no content.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// A 401 or 403 from the registry or its token service. A CDN's is [`Self::Broken`].
    #[error("{0}")]
    Refused(Arc<Refusal>),
    #[error("{server} answered {status}{}", Remark(body))]
    Status {
        server: Arc<str>,
        status: StatusCode,
        body: ErrorBody,
        retry_after: Option<Duration>,
        /// It came with `ratelimit-remaining: 0`.
        is_quota_spent: bool,
    },
    #[error("{0}")]
    Unreachable(Arc<str>),
    #[error("{0}")]
    Timeout(Arc<str>),
    /// A connection that broke, or an answer that makes no sense.
    #[error("{0}")]
    Broken(Arc<str>),
    /// An answer with another range than was asked for.
    #[error("{0}")]
    WrongRange(Arc<str>),
    /// A success whose content is not the object asked for, such as a gateway's sign-in page.
    #[error("{0}")]
    WrongContent(Arc<str>),
    /// nearpull's configuration or its address filter does not allow the request.
    #[error("{0}")]
    Forbidden(Arc<str>),
    /// A certificate or the like is missing or wrong.
    #[error("{0}")]
    Misconfigured(Arc<str>),
    /// The runtime might get another answer than nearpull can, so the request is left to it.
    #[error("{0}")]
    SteppedAside(StepAside),
    #[error("nearpull is at its limit of requests to registries")]
    Busy,
    /// The answer depends on the caller's login, and it has not been asked for that.
    #[error("{0}")]
    LoginWanted(Arc<str>),
}

/// Which side an error is down to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The server has answered no: the object is missing, or not for this caller.
    Caller,
    /// The server has failed to say yes or no.
    Upstream,
    /// nearpull did not ask.
    Nearpull,
}

#[derive(Debug, Clone)]
pub struct Refusal {
    pub server: Arc<str>,
    pub status: StatusCode,
    pub challenge: Option<Challenge>,
    pub body: ErrorBody,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} answered {}{}", self.server, self.status, Remark(&self.body))
    }
}

struct Remark<'a>(&'a ErrorBody);

impl fmt::Display for Remark<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.message.is_empty() { Ok(()) } else { write!(f, ": {}", self.0.message) }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Arc::new(refusal))
    }
}

impl Error {
    pub fn broken(message: impl fmt::Display) -> Self {
        Self::Broken(message.to_string().into())
    }

    pub fn wrong_content(server: impl fmt::Display) -> Self {
        Self::WrongContent(
            format!("{server} answered with something else than was asked for, such as a web page").into(),
        )
    }

    pub fn timeout(server: impl fmt::Display, limit: Duration) -> Self {
        Self::Timeout(format!("{server} gave no answer within {:.1} s", limit.as_secs_f64()).into())
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused(refusal) => Some(refusal.status),
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { *retry_after } else { None }
    }

    pub fn side(&self) -> Side {
        match self {
            Self::Status { status, .. }
                if status.is_server_error() || matches!(status.as_u16(), 408 | 429) =>
            {
                Side::Upstream
            }
            Self::Refused(_) | Self::Status { .. } | Self::LoginWanted(_) => Side::Caller,
            Self::Unreachable(_)
            | Self::Timeout(_)
            | Self::Broken(_)
            | Self::WrongRange(_)
            | Self::WrongContent(_) => Side::Upstream,
            Self::Forbidden(_) | Self::Misconfigured(_) | Self::SteppedAside(_) | Self::Busy => {
                Side::Nearpull
            }
        }
    }

    pub fn is_outage(&self) -> bool {
        self.side() == Side::Upstream
    }

    /// Whether the server says that it has too much to do.
    pub fn is_throttling(&self) -> bool {
        matches!(self.status(), Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE))
    }

    /// Whether the same request may well succeed soon.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Status { is_quota_spent: true, retry_after: None, .. }
            | Self::Status { status: StatusCode::NOT_IMPLEMENTED, .. }
            | Self::WrongContent(_) => false,
            _ => self.is_outage(),
        }
    }
}

/// An error and its causes on one line. hyper's own message seldom says what happened.
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes: Vec<String> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.join(": ")
}
