//! Answering a challenge.

use std::time::Duration;

use http::{HeaderValue, Method, StatusCode, header};
use serde_json::Value;

use crate::{
    Attempt, Error, Login, Refusal, Url,
    transport::{Exchange, Transport},
};

const DEFAULT_LIFETIME: f64 = 60.0;
const LONGEST_LIFETIME: f64 = 12.0 * 3600.0;
const LONGEST_REPLY: usize = 256 << 10;

pub struct TokenRequest<'a> {
    pub realm: Url,
    pub service: Option<&'a str>,
    pub scope: &'a str,
    pub login: Option<&'a Login>,
    /// The node's extra headers, which containerd also sends to the realm.
    pub secrets: http::HeaderMap,
    pub attempt: Attempt,
}

impl TokenRequest<'_> {
    /// The `Authorization` header, and how long to use it.
    pub async fn send(self, transport: &Transport) -> Result<(HeaderValue, Duration), Error> {
        let (realm, has_login) = (self.realm.clone(), self.login.is_some());
        let unusable = |what: &str| Error::broken(format_args!("the token service {realm} {what}"));
        let mut response =
            transport.send(self.exchange().ok_or_else(|| unusable("has no valid URL"))?).await?;
        if !response.status.is_success() {
            return Err(match response.into_error(&realm).await {
                // OAuth's way to refuse a login.
                Error::Status { server, status: StatusCode::BAD_REQUEST, body, .. } if has_login => {
                    Refusal { server, status: StatusCode::UNAUTHORIZED, challenge: None, body }.into()
                }
                // A 404 here says nothing about the image.
                Error::Status { status, .. }
                    if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS =>
                {
                    unusable(&format!("answered {status}"))
                }
                error => error,
            });
        }
        parse_reply(&response.bytes(LONGEST_REPLY).await?).ok_or_else(|| unusable("sent no token"))
    }

    /// A GET, which every registry takes. Only an identity token needs OAuth's POST.
    fn exchange(self) -> Option<Exchange> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(self.service.map(|service| ("service", service)));
        let mut exchange = Exchange {
            secrets: self.secrets,
            attempt: self.attempt,
            ..Exchange::new(Method::GET, self.realm)
        };
        if let Some(Login::IdentityToken(token)) = self.login {
            let grant = [
                ("scope", self.scope),
                ("grant_type", "refresh_token"),
                ("client_id", "nearpull"),
                ("refresh_token", token),
            ];
            exchange.body = form.extend_pairs(grant).finish().into();
            exchange.method = Method::POST;
            exchange
                .headers
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
            return Some(exchange);
        }
        let query = form.extend_pairs(self.scope.split_whitespace().map(|scope| ("scope", scope))).finish();
        let separator = if exchange.url.uri().query().is_some() { '&' } else { '?' };
        exchange.url = Url::parse(&format!("{}{separator}{query}", exchange.url.uri()))?;
        if let Some(basic) = self.login.and_then(Login::basic) {
            exchange.secrets.insert(header::AUTHORIZATION, basic);
        }
        Some(exchange)
    }
}

pub fn bearer(token: &str) -> Option<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    header.set_sensitive(true);
    Some(header)
}

/// The lifetime counts from now, not from `issued_at`, since the two clocks may differ.
fn parse_reply(reply: &[u8]) -> Option<(HeaderValue, Duration)> {
    let reply: Value = serde_json::from_slice(reply).ok()?;
    let token = ["token", "access_token"]
        .iter()
        .find_map(|key| reply[key].as_str().filter(|token| !token.is_empty()))?;
    let seconds = reply["expires_in"].as_f64().filter(|seconds| *seconds > 0.0).unwrap_or(DEFAULT_LIFETIME);
    // A little short, so that it does not expire on its way.
    Some((bearer(token)?, Duration::from_secs_f64(seconds.min(LONGEST_LIFETIME) * 0.95)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_are_read_in_each_registrys_spelling() {
        let read = |reply: &str| parse_reply(reply.as_bytes()).map(|(header, life)| (header, life.as_secs()));
        let header = HeaderValue::from_static("Bearer t");
        assert_eq!(
            read(r#"{"token":"t","expires_in":100,"issued_at":"1999-01-01T00:00:00Z"}"#),
            Some((header.clone(), 95))
        );
        assert_eq!(
            read(r#"{"token":"","access_token":"t","expires_in":"soon"}"#),
            Some((header.clone(), 57))
        );
        assert_eq!(read(r#"{"token":"t","expires_in":1e300}"#), Some((header, 41_040)));
        assert_eq!(read(r#"{"token":"a\r\nb"}"#), None);
        assert_eq!(read("<html>"), None);
    }
}
