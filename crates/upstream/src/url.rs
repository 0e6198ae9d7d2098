//! URLs, kept byte for byte as a server wrote them: a signed one breaks if it is normalised.

use std::{fmt, net::IpAddr, str::FromStr};

use http::{Uri, uri::Scheme};
use nearpull_oci::Registry;

/// An absolute HTTP or HTTPS URL. `Display` and `Debug` give its origin only, as the rest may be a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Url(Uri);

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        // Go's parser lets these through, and hyper's does not. A server reads their escapes as the same bytes.
        let escape = |byte: u8| match byte {
            b' ' | b'"' | b'<' | b'>' | b'`' | 0x80.. => format!("%{byte:02X}"),
            _ => char::from(byte).into(),
        };
        Self::new(text.split('#').next()?.bytes().map(escape).collect::<String>().parse().ok()?)
    }

    pub(crate) fn new(uri: Uri) -> Option<Self> {
        let is_web = matches!(uri.scheme_str(), Some("http" | "https"));
        let authority = uri.authority()?;
        let has_plain_port = authority.as_str() == authority.host() || authority.port_u16().is_some();
        (is_web && has_plain_port && !authority.host().is_empty() && !authority.as_str().contains('@'))
            .then_some(Self(uri))
    }

    /// Resolves a `Location` header.
    pub fn join(&self, reference: &str) -> Option<Self> {
        let has_scheme = reference.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
        if has_scheme {
            return Self::parse(reference);
        } else if reference.starts_with("//") {
            return Self::parse(&format!("{}:{reference}", self.0.scheme()?));
        } else if reference.starts_with('/') {
            return Self::parse(&format!("{self}{reference}"));
        } else if reference.starts_with('?') {
            return Self::parse(&format!("{self}{}{reference}", self.0.path()));
        }
        let (mut directory, mut rest) =
            (self.0.path().rsplit_once('/')?.0, reference.trim_start_matches("./"));
        while let Some(below) = rest.strip_prefix("../") {
            (directory, rest) = (directory.rsplit_once('/').unwrap_or_default().0, below);
        }
        Self::parse(&format!("{self}{directory}/{rest}"))
    }

    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn is_tls(&self) -> bool {
        self.0.scheme() == Some(&Scheme::HTTPS)
    }

    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host().parse().ok()
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or(if self.is_tls() { 443 } else { 80 })
    }

    pub fn is_loopback(&self) -> bool {
        self.host().eq_ignore_ascii_case("localhost") || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn same_origin(&self, other: &Self) -> bool {
        self.is_tls() == other.is_tls()
            && self.port() == other.port()
            && self.host().eq_ignore_ascii_case(other.host())
    }

    /// The host and port as a registry's name, under which its logins are filed.
    pub fn registry(&self) -> Option<Registry> {
        self.0.authority()?.as_str().parse().ok()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let authority = self.0.authority().map_or("", |authority| authority.as_str());
        write!(f, "{}://{authority}", self.0.scheme_str().unwrap_or_default())
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where a server has its repositories: an origin, and the path before their names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BaseUrl {
    pub origin: Url,
    /// `/v2`, or `/v2/project` for a proxy project.
    pub root: String,
}

impl BaseUrl {
    /// Where a registry is when nothing says otherwise.
    pub fn of(registry: &Registry) -> Option<Self> {
        if registry.is_docker_hub() { "registry-1.docker.io" } else { registry.as_str() }.parse().ok()
    }

    /// Splits a URL into its origin and its path with no trailing slash. No scheme means HTTPS.
    pub(crate) fn split(text: &str) -> Option<(Url, String)> {
        let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") })?;
        let path = url.0.path().trim_end_matches('/').to_owned();
        url.0.query().is_none().then_some((url.join("/")?, path))
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.root)
    }
}

impl FromStr for BaseUrl {
    type Err = &'static str;

    /// A path is put after `/v2`, unless it has a `v2` of its own.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let advice = "this is not a URL like https://registry.example or http://127.0.0.1:5000, with no login or query";
        let (origin, path) = Self::split(text).ok_or(advice)?;
        let root = if path.split('/').any(|part| part == "v2") { path } else { format!("/v2{path}") };
        Ok(Self { origin, root })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirect_targets_resolve_with_their_queries_untouched() {
        let base = Url::parse("https://r.example/v2/a/blobs/x?ns=y").unwrap();
        for (reference, target) in [
            ("HTTP://cdn.example/a/../b?sig='%2f+|#top", "http://cdn.example/a/../b?sig='%2f+|"),
            ("//cdn.example/b", "https://cdn.example/b"),
            ("/b?next=https://c", "https://r.example/b?next=https://c"),
            ("?sig=1", "https://r.example/v2/a/blobs/x?sig=1"),
            ("./b", "https://r.example/v2/a/blobs/b"),
            ("../../../../../b", "https://r.example/b"),
        ] {
            assert_eq!(base.join(reference).unwrap().uri().to_string(), target);
        }
        for reference in ["ftp://a/b", "https://user:secret@a/b", "https://a:port/b"] {
            assert_eq!(base.join(reference), None, "{reference}");
        }
    }

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let same = |a, b| Url::parse(a).unwrap().same_origin(&Url::parse(b).unwrap());
        assert!(same("https://a.example/x", "https://A.example:443/y"));
        assert!(!same("https://a.example", "http://a.example:443") && !same("http://a:1", "http://a:2"));
    }

    #[test]
    fn a_path_becomes_a_prefix_of_the_repository() {
        let root = |text: &str| text.parse::<BaseUrl>().unwrap().root;
        assert_eq!(
            [root("a.example/"), root("http://a/hub/"), root("http://a/v2/hub")],
            ["/v2", "/v2/hub", "/v2/hub"]
        );
    }
}
