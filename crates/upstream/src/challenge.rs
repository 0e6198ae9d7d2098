use http::{HeaderMap, HeaderValue, header::WWW_AUTHENTICATE};
use http_auth::ChallengeParser;

/// A registry's `WWW-Authenticate` headers, kept as they came so that they can be relayed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Challenge(Vec<HeaderValue>);

#[derive(Debug, PartialEq, Eq)]
pub enum Scheme {
    Basic,
    Bearer { realm: String, service: Option<String>, scope: Option<String> },
}

impl Challenge {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        // Copies, since a header is a view of its connection's whole read buffer.
        let copy = |header: &HeaderValue| HeaderValue::from_bytes(header.as_bytes()).ok();
        let all: Vec<HeaderValue> = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(copy).collect();
        (!all.is_empty()).then_some(Self(all))
    }

    /// For a server that takes a login and never asks for it.
    pub(crate) fn basic() -> Self {
        Self(vec![HeaderValue::from_static("Basic realm=\"registry\"")])
    }

    pub fn headers(&self) -> &[HeaderValue] {
        &self.0
    }

    /// Says that the caller's token has expired, without which containerd would present the same one again.
    pub fn with_invalid_token(&self) -> Self {
        let mark = |header: &HeaderValue| {
            let text = header
                .to_str()
                .ok()
                .filter(|text| text.to_lowercase().starts_with("bearer ") && !text.contains("error="))?;
            HeaderValue::try_from(format!("{text},error=\"invalid_token\"")).ok()
        };
        Self(self.0.iter().map(|header| mark(header).unwrap_or_else(|| header.clone())).collect())
    }

    /// Bearer if it is offered, as every client prefers.
    pub(crate) fn scheme(&self) -> Option<Scheme> {
        // The parser takes only one space after the scheme, where the RFC allows several.
        let headers = self.0.iter().filter_map(|header| header.to_str().ok());
        let headers: Vec<String> =
            headers.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        let offers = headers.iter().flat_map(|text| ChallengeParser::new(text).map_while(Result::ok));
        let mut basic = None;
        for offer in offers {
            let parameter = |name: &str| {
                offer
                    .params
                    .iter()
                    .find(|(key, _)| key.eq_ignore_ascii_case(name))
                    .map(|(_, value)| value.to_unescaped())
            };
            if let Some(realm) = parameter("realm").filter(|_| offer.scheme.eq_ignore_ascii_case("bearer")) {
                return Some(Scheme::Bearer {
                    realm,
                    service: parameter("service"),
                    scope: parameter("scope"),
                });
            } else if offer.scheme.eq_ignore_ascii_case("basic") {
                basic = Some(Scheme::Basic);
            }
        }
        // Some servers leave a value unquoted that must be quoted, as in `Basic realm=/`. Basic needs none of them.
        let is_basic =
            |text: &String| text.split(' ').next().is_some_and(|it| it.eq_ignore_ascii_case("basic"));
        basic.or_else(|| headers.iter().any(is_basic).then_some(Scheme::Basic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn challenge(headers: &[&'static str]) -> Challenge {
        Challenge(headers.iter().copied().map(HeaderValue::from_static).collect())
    }

    #[test]
    fn bearer_is_preferred_and_needs_no_service() {
        let bearer = Scheme::Bearer {
            realm: "https://a/t".into(),
            service: None,
            scope: Some("repository:a:pull,push".into()),
        };
        let both = challenge(&[
            r#"Basic realm="x""#,
            r#"bearer Realm="https://a/t",scope="repository:a:pull,push""#,
        ]);
        assert_eq!(both.scheme(), Some(bearer));
        assert_eq!(challenge(&["Negotiate, Basic realm=x"]).scheme(), Some(Scheme::Basic));
        assert_eq!(challenge(&["Basic realm=/"]).scheme(), Some(Scheme::Basic));
        assert_eq!(challenge(&["Bearer"]).scheme(), None);
    }

    #[test]
    fn the_registrys_own_error_is_kept() {
        let marked = challenge(&[r#"Bearer realm="a""#, "Basic realm=a"]).with_invalid_token();
        assert_eq!(marked, challenge(&[r#"Bearer realm="a",error="invalid_token""#, "Basic realm=a"]));
        assert_eq!(marked.with_invalid_token(), marked);
    }
}
