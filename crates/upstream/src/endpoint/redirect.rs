//! A name that redirects to another registry, as lscr.io and other Scarf gateways do.
//!
//! The second registry may ask for a token of its own. It is given an anonymous one: no credential or login that
//! was meant for the first ever reaches it.

use http::{StatusCode, header};

use super::Endpoint;
use crate::{
    Challenge, Error, Request, Response, challenge::Scheme, token::TokenRequest, transport::Exchange,
};

impl Endpoint {
    /// If `response` is a challenge from where `request` was redirected to, answers it and asks there again.
    pub(super) async fn answer_foreign_challenge(
        &self,
        request: &Request,
        mut response: Response,
    ) -> Result<Response, Error> {
        let is_foreign =
            response.status == StatusCode::UNAUTHORIZED && !response.url.same_origin(self.origin());
        let scheme = Challenge::of(&response.headers).filter(|_| is_foreign).and_then(|it| it.scheme());
        let Some(Scheme::Bearer { realm, service, scope }) = scheme else { return Ok(response) };
        response.drain().await;

        let target = response.url;
        let key = (target.to_string(), request.repository.clone());
        let token = match self.foreign_tokens.get(&key) {
            Some(token) => token,
            None => {
                let invalid = || Error::broken(format_args!("{target} names no valid token realm"));
                let login = TokenRequest {
                    realm: target.join(&realm).ok_or_else(invalid)?,
                    service: service.as_deref(),
                    scope: &scope.unwrap_or_else(|| format!("repository:{}:pull", request.repository)),
                    login: None,
                    secrets: Default::default(),
                    attempt: request.attempt,
                };
                // Its refusal must not be relayed as the first registry's, whose challenge the caller would answer.
                let (token, lifetime) = login.send(&self.transport).await.map_err(|error| match error {
                    Error::Refused(refusal) => Error::broken(refusal),
                    error => error,
                })?;
                self.foreign_tokens.insert(key.clone(), token.clone(), lifetime);
                token
            }
        };

        let mut exchange = Exchange::new(request.method.clone(), target);
        (exchange.headers, exchange.attempt) = (request.headers.clone(), request.attempt);
        exchange.secrets.insert(header::AUTHORIZATION, token);
        let response = self.transport.send(exchange).await?;
        if response.status == StatusCode::UNAUTHORIZED {
            self.foreign_tokens.remove(&key);
        }
        Ok(Response { was_redirected: true, ..response })
    }
}
