//! What a server has said about its rate limits: `Retry-After`, and Docker Hub's quota headers.

use std::{mem::Discriminant, time::Duration};

use http::Method;
use nearpull_oci::{Repository, Resource};
use parking_lot::Mutex;

use crate::{Error, ExpiringMap, Identity, Request, Response};

const REMEMBERED: usize = 256;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Docker Hub's quota of manifest downloads, as last reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateLimit {
    pub limit: u64,
    pub remaining: u64,
}

/// A `Retry-After` applies only to requests like the one that got it. Docker Hub, for one, limits manifest GETs and
/// goes on answering HEADs and blobs.
type Scope = (Identity, Repository, Method, Discriminant<Resource>);

fn scope(identity: &Identity, request: &Request) -> Scope {
    let kind = std::mem::discriminant(&request.resource);
    (identity.clone(), request.repository.clone(), request.method.clone(), kind)
}

pub struct Throttle {
    waits: ExpiringMap<Scope, Error>,
    rate_limit: Mutex<Option<RateLimit>>,
}

impl Throttle {
    pub fn new() -> Self {
        Self { waits: ExpiringMap::new(REMEMBERED), rate_limit: Mutex::default() }
    }

    /// Repeats the server's own error for as long as it asked for such requests to wait.
    pub fn check(&self, identity: &Identity, request: &Request) -> Result<(), Error> {
        let Some((mut error, left)) = self.waits.get_with_time_left(&scope(identity, request)) else {
            return Ok(());
        };
        if let Error::Status { retry_after, .. } = &mut error {
            *retry_after = Some(left);
        }
        Err(error)
    }

    pub fn note_result(&self, identity: &Identity, request: &Request, error: Option<&Error>) {
        // A blob is mostly refused for being one transfer too many, which ends when any other transfer does.
        if matches!(request.resource, Resource::Blob(_)) {
            return;
        }
        match error.and_then(|error| Some((error, error.retry_after()?))) {
            Some((error, wait)) => {
                self.waits.insert(scope(identity, request), error.clone(), wait.min(LONGEST_WAIT));
            }
            None => self.waits.remove(&scope(identity, request)),
        }
    }

    pub fn note_response(&self, response: &Response) {
        if let Some((limit, remaining)) = response.quota("ratelimit-limit").zip(response.quota_left()) {
            *self.rate_limit.lock() = Some(RateLimit { limit, remaining });
        }
    }

    pub fn rate_limit(&self) -> Option<RateLimit> {
        *self.rate_limit.lock()
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use nearpull_oci::{Accept, Digest, Reference};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn retry_after_holds_for_its_time_and_only_for_what_was_throttled() {
        let (app, other, digest) = ("app".parse().unwrap(), "other".parse().unwrap(), Digest::sha256(b""));
        let manifest = |method, repository| {
            Request::manifest(method, repository, Reference::Digest(digest.clone()), &Accept::anything())
        };
        let error = Error::Status {
            server: "a".into(),
            status: StatusCode::TOO_MANY_REQUESTS,
            body: Default::default(),
            retry_after: Some(Duration::from_secs(5)),
            is_quota_spent: false,
        };
        let (throttle, throttled) = (Throttle::new(), manifest(Method::GET, &app));
        throttle.note_result(&Identity::Anonymous, &throttled, Some(&error));

        assert!(throttle.check(&Identity::Anonymous, &throttled).is_err());
        assert!(throttle.check(&Identity::Node, &throttled).is_ok());
        for spared in
            [manifest(Method::HEAD, &app), manifest(Method::GET, &other), Request::blob(&app, &digest, &[])]
        {
            assert!(throttle.check(&Identity::Anonymous, &spared).is_ok(), "{spared:?}");
        }
        tokio::time::advance(Duration::from_secs(5)).await;
        assert!(throttle.check(&Identity::Anonymous, &throttled).is_ok());
    }
}
