use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use http::Uri;

/// With the longest names of images, keys then stay below the 1,024 bytes that stores allow.
const LONGEST_URL: usize = 255;

#[derive(Debug, Clone)]
pub struct Settings {
    pub url: BucketUrl,
    /// If absent, the cloud's own.
    pub endpoint: Option<Endpoint>,
    /// Whether private images are uploaded.
    pub private: bool,
    /// How long a pull waits for an answer, or for the next byte.
    pub timeout: Duration,
    /// PEM files that add to the system's roots.
    pub ca_files: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Service {
    S3,
    Google,
    Azure,
}

impl Service {
    fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }
}

/// `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`. The prefix is optional.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BucketUrl {
    pub(crate) service: Service,
    pub(crate) name: String,
    /// Empty, or with a slash at its end.
    pub(crate) prefix: String,
}

impl FromStr for BucketUrl {
    type Err = String;

    /// An error does not repeat the text, which may hold a key.
    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let service = [Service::S3, Service::Google, Service::Azure]
            .into_iter()
            .find(|service| scheme.eq_ignore_ascii_case(service.scheme()))
            .ok_or(
                "write s3://, gs:// or az://, and the bucket's name; a server's address goes in endpoint",
            )?;
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let is_part = |part: &str| part.chars().all(is_allowed) && !part.trim_matches('.').is_empty();
        let rest = rest.trim_end_matches('/');
        if text.len() > LONGEST_URL || !rest.split('/').all(is_part) {
            return Err(format!(
                "write it like s3://images/cluster-a, in at most {LONGEST_URL} letters, digits, '/', '.', '_' and '-'"
            ));
        }
        let (name, prefix) =
            rest.split_once('/').map_or((rest, String::new()), |it| (it.0, format!("{}/", it.1)));
        Ok(Self { service, name: name.into(), prefix })
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = format!("{}://{}/{}", self.service.scheme(), self.name, self.prefix);
        f.pad(url.trim_end_matches('/'))
    }
}

/// The address of a server that stands in for the cloud's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint(pub(crate) String);

impl Endpoint {
    pub(crate) fn is_plain_http(&self) -> bool {
        self.0.starts_with("http://")
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['@', '?', '#']) {
            return Err("give only the server's address; credentials go in environment variables".into());
        }
        let endpoint = text.parse::<Uri>().ok().and_then(|uri| {
            let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
            // `Uri` takes hosts and ports that the HTTP client does not.
            let server =
                uri.authority().filter(|it| it.as_str().parse::<nearpull_oci::Registry>().is_ok())?;
            Some(Self(format!("{scheme}://{server}{}", uri.path().trim_end_matches('/'))))
        });
        endpoint.ok_or_else(|| format!("{text:?} is not a URL: write it like https://minio.example:9000"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_service_a_bucket_and_perhaps_a_prefix() {
        for (text, service, prefix) in [
            ("s3://images", Service::S3, ""),
            ("gs://images/a/b", Service::Google, "a/b/"),
            ("az://images/cluster-a", Service::Azure, "cluster-a/"),
        ] {
            let url: BucketUrl = format!("{text}/").parse().unwrap();
            assert_eq!((url.service, &*url.name, &*url.prefix), (service, "images", prefix));
            assert_eq!(url.to_string(), text);
        }
    }

    #[test]
    fn a_mistake_is_refused_without_repeating_a_secret() {
        for text in
            ["images", "https://secret", "s3://", "s3://a//b", "s3://a/../b", "s3://key:secret@a", "s3://a b"]
        {
            assert!(!text.parse::<BucketUrl>().unwrap_err().contains("secret"), "{text}");
        }
        for text in
            ["minio:9000", "ftp://a", "http://a:99999", "http://key:secret@a", "https://a/?sig=secret"]
        {
            assert!(!text.parse::<Endpoint>().unwrap_err().contains("secret"), "{text}");
        }
        assert_eq!("http://[::1]:9000/".parse(), Ok(Endpoint("http://[::1]:9000".into())));
    }
}
