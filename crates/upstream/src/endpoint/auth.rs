//! An endpoint's side of challenges and tokens.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, StatusCode};
use nearpull_oci::{ErrorBody, Repository};
use tokio::time::timeout;
use tracing::warn;

use super::Endpoint;
use crate::{
    Attempt, Challenge, Credential, Error, Identity, Login, Refusal, Request, Response,
    challenge::Scheme,
    token::{self, TokenRequest},
    transport::Exchange,
};

/// How long a login that needs no token is used before the node's credentials are looked at again.
const DIRECT_LOGIN_LIFETIME: Duration = Duration::from_secs(60);
const PING_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Token {
    header: HeaderValue,
    /// What it answers. The challenge that comes with a refused token can be another, or none.
    challenge: Challenge,
    /// The login, if the header is that itself and so has yet to be judged by the server.
    direct: Option<Login>,
}

impl Endpoint {
    /// The challenge that `request` meets when it carries nothing.
    pub async fn challenge(&self, request: &Request) -> Option<Arc<Refusal>> {
        match self.exchange(request, &Identity::Anonymous, None).await {
            Err(Error::Refused(refusal)) if refusal.challenge.is_some() => Some(refusal),
            _ => None,
        }
    }

    /// How a client would log in for `repository`, if this server is known to take logins at all.
    pub async fn known_challenge(self: &Arc<Self>, repository: &Repository) -> Option<Challenge> {
        match self.tokens.peek(&(Identity::Anonymous, repository.clone())) {
            Some(token) => Some(token.challenge),
            None => self.ping(&Identity::Anonymous).await,
        }
    }

    /// Whether this server has asked for a token for `repository`.
    pub fn has_challenged(&self, repository: &Repository) -> bool {
        [Identity::Anonymous, Identity::Node]
            .into_iter()
            .any(|identity| self.tokens.peek(&(identity, repository.clone())).is_some())
    }

    /// Whether the node has a login here that it can use. A helper is waited for as long as `time_limit`, if given.
    pub async fn has_login(&self, repository: &Repository, time_limit: Option<Duration>) -> bool {
        let login = match (&self.keyring, time_limit) {
            (Some(keyring), Some(time_limit)) => keyring.login_within(repository, time_limit).await,
            _ => self.login(repository).await,
        };
        login.is_some()
    }

    async fn login(&self, repository: &Repository) -> Option<Login> {
        self.keyring.as_ref()?.login(repository).await
    }

    pub(super) async fn authorized(
        self: &Arc<Self>,
        request: &Request,
        identity: &Identity,
    ) -> Result<Response, Error> {
        if let Identity::Caller { credential: Credential::Header(header), .. } = identity {
            return self.exchange(request, identity, Some(header)).await;
        }
        let key = (identity.clone(), request.repository.clone());
        let mut token = self.tokens.peek(&key);
        let mut first_challenge = token.as_ref().map(|token| token.challenge.clone());
        // A refused token is replaced once. A new anonymous one would come out the same, but a new one of the
        // node's may rest on credentials that have been replaced meanwhile.
        let mut logins_left = if token.is_none() && *identity == Identity::Node { 2 } else { 1 };
        loop {
            let refusal = match self.exchange_with(request, identity, token.as_ref()).await {
                Err(Error::Refused(refusal)) => refusal,
                // Some registries challenge only at `/v2/` or never, and answer 404 until they are shown a token or a login.
                Err(missing) if missing.status() == Some(StatusCode::NOT_FOUND) && token.is_none() => {
                    let unasked = || {
                        matches!(identity, Identity::Node | Identity::Caller { .. }).then(Challenge::basic)
                    };
                    let Some(challenge) = self.ping(identity).await.or_else(unasked) else {
                        return Err(missing);
                    };
                    match self.token(request, identity, challenge, missing.clone()).await {
                        Ok(new) => token = Some(new),
                        Err(_) => return Err(missing),
                    }
                    continue;
                }
                other => return other,
            };
            if let Some(refused) = &token {
                self.tokens.forget_if(&key, |token| token.header == refused.header);
                if let Some(keyring) = self.keyring.as_ref().filter(|_| *identity == Identity::Node) {
                    keyring.forget(&request.repository);
                }
            }
            if first_challenge.is_none() {
                first_challenge = match refusal.challenge.clone() {
                    None => self.ping(identity).await,
                    challenge => challenge,
                };
            }
            let refuse =
                |refusal: &Refusal| Refusal { challenge: first_challenge.clone(), ..refusal.clone() }.into();
            // Harbor answers a bad token with a Basic challenge, which is not the way to a new one.
            let newer =
                refusal.challenge.clone().filter(|new| matches!(new.scheme(), Some(Scheme::Bearer { .. })));
            let Some(challenge) = newer.or(first_challenge.clone()).filter(|_| logins_left > 0) else {
                return Err(refuse(&refusal));
            };
            logins_left -= 1;

            match self.token(request, identity, challenge, Error::Refused(refusal.clone())).await {
                Ok(new) if new.direct.is_some() && token.is_some_and(|old| old.header == new.header) => {
                    return Err(refuse(&refusal));
                }
                Ok(new) => token = Some(new),
                Err(Error::Refused(refusal)) => return Err(refuse(&refusal)),
                Err(error) => return Err(error),
            }
        }
    }

    /// Answers `challenge`, once for all who meet it at the same time. If this identity has no answer to it, the
    /// error is `otherwise`.
    async fn token(
        self: &Arc<Self>,
        request: &Request,
        identity: &Identity,
        challenge: Challenge,
        otherwise: Error,
    ) -> Result<Token, Error> {
        let key = (identity.clone(), request.repository.clone());
        let (endpoint, (identity, repository), attempt) = (self.clone(), key.clone(), request.attempt);
        let log_in = move || async move {
            let limit = endpoint.tuning.answer_timeout;
            let token = timeout(limit, endpoint.log_in(&identity, &repository, challenge, attempt)).await;
            token.map_err(|_| Error::timeout("the login", limit))??.ok_or(otherwise)
        };
        self.tokens.get(key, log_in).await
    }

    async fn exchange_with(
        &self,
        request: &Request,
        identity: &Identity,
        token: Option<&Token>,
    ) -> Result<Response, Error> {
        let exchange = self.exchange(request, identity, token.map(|token| &token.header));
        self.presenting(token.and_then(|token| token.direct.as_ref()), &request.repository, exchange).await
    }

    /// Runs `work`, which presents `login`, unless that has just been refused.
    async fn presenting<T>(
        &self,
        login: Option<&Login>,
        repository: &Repository,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let Some(login) = login else { return work.await };
        let attempt = self.lockout.attempt(login, repository).await.map_err(|pause| {
            let message =
                format!("the login was refused, and is not tried again for {} s", pause.as_secs() + 1);
            let (server, body) = (self.origin().to_string().into(), ErrorBody { code: None, message });
            Refusal { server, status: StatusCode::UNAUTHORIZED, challenge: None, body }
        })?;
        let result = work.await;
        match &result {
            Err(Error::Refused(refusal)) => {
                warn!(error = %refusal, "a login was refused");
                attempt.refused(refusal.status == StatusCode::FORBIDDEN);
            }
            Ok(_) => attempt.accepted(),
            Err(_) => {}
        }
        result
    }

    /// Some registries refuse without saying how to log in. Their `/v2/` says.
    async fn ping(self: &Arc<Self>, identity: &Identity) -> Option<Challenge> {
        let (endpoint, own) = (self.clone(), identity.clone());
        let exchange = Exchange {
            secrets: self.auth_headers(identity),
            ..Exchange::new(Method::GET, self.origin().join("/v2/")?)
        };
        let ping = || async move {
            let limit = endpoint.tuning.answer_timeout;
            let response = timeout(limit, endpoint.transport(&own).send(exchange)).await;
            let mut response = response.map_err(|_| Error::timeout(endpoint.origin(), limit))??;
            response.drain().await;
            let challenge =
                Challenge::of(&response.headers).filter(|_| response.url.same_origin(endpoint.origin()));
            let is_settled = challenge.is_some() || response.status.is_success();
            Ok((challenge, if is_settled { PING_LIFETIME } else { Duration::ZERO }))
        };
        self.pings.get(identity.uses_client_auth(), ping).await.ok()?
    }

    /// `None` if this identity has no answer to the challenge.
    async fn log_in(
        &self,
        identity: &Identity,
        repository: &Repository,
        challenge: Challenge,
        attempt: Attempt,
    ) -> Result<Option<(Token, Duration)>, Error> {
        let login = match identity {
            Identity::Node => self.login(repository).await,
            Identity::Caller { credential, .. } => credential.login().cloned(),
            Identity::Anonymous | Identity::ClientAuth => None,
        };
        let direct = |header: Option<HeaderValue>| {
            Some((
                Token { header: header?, challenge: challenge.clone(), direct: login.clone() },
                DIRECT_LOGIN_LIFETIME,
            ))
        };
        let (realm, service, scope) = match (challenge.scheme(), &login) {
            (_, Some(Login::RegistryToken(token))) => return Ok(direct(token::bearer(token))),
            (Some(Scheme::Basic), Some(login)) => return Ok(direct(login.basic())),
            (Some(Scheme::Bearer { realm, service, scope }), _) => (realm, service, scope),
            _ => return Ok(None),
        };

        let origin = self.origin();
        let realm = origin
            .join(&realm)
            .ok_or_else(|| Error::broken(format_args!("{origin} names no valid token realm")))?;
        let secrets = self.auth_headers(identity);
        if origin.is_tls() && !realm.is_tls() && (login.is_some() || !secrets.is_empty()) {
            return Err(Error::Forbidden(
                format!("will not send a login for {origin} to {realm} in the clear").into(),
            ));
        }
        // The challenge of a ping names no repository, or a placeholder.
        let prefix =
            self.base.root.rsplit_once("/v2/").map_or(String::new(), |(_, prefix)| format!("{prefix}/"));
        let scope = scope.filter(|scope| !scope.is_empty() && scope != "repository:user/image:pull");
        let scope = scope.unwrap_or_else(|| format!("repository:{prefix}{repository}:pull"));

        let request = TokenRequest {
            realm,
            service: service.as_deref(),
            scope: &scope,
            login: login.as_ref(),
            secrets,
            attempt,
        };
        let reply = self.presenting(login.as_ref(), repository, request.send(self.transport(identity))).await;
        if let (Err(Error::Refused(_)), Some(keyring), Some(_)) = (&reply, &self.keyring, &login) {
            keyring.forget(repository);
        }
        let (header, lifetime) = reply?;
        Ok(Some((Token { header, challenge, direct: None }, lifetime)))
    }
}
