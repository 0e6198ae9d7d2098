//! Which of the bucket's requests go through an HTTP proxy.
//!
//! Left to itself, the client would also send its requests for credentials there, with a pod's token in them.

/// Where the clouds hand out credentials: on the node, or at a link-local address.
const CREDENTIAL_HOSTS: &str =
    "localhost,127.0.0.0/8,::1,169.254.0.0/16,fd00:ec2::/32,metadata.google.internal";
const ALL_HOSTS: &str = "*,0.0.0.0/0,::/0";

#[derive(Debug, PartialEq, Eq)]
pub struct HttpProxy {
    pub url: String,
    /// Written as in `NO_PROXY`.
    pub excludes: String,
}

/// `None` if no proxy is set at all. Only naming one turns off the client's own reading of the environment, so a proxy
/// for the other scheme is named too, with every host excluded.
pub fn choose(variables: &[(String, String)], is_plain_http: bool) -> Option<HttpProxy> {
    let get = |name: &str| {
        let mut values =
            variables.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, it)| it.trim());
        values.find(|value| !value.is_empty())
    };
    let (own, other) =
        if is_plain_http { ("HTTP_PROXY", "HTTPS_PROXY") } else { ("HTTPS_PROXY", "HTTP_PROXY") };
    let (url, excludes) = match (get(own).or(get("ALL_PROXY")), get("NO_PROXY")) {
        (Some(url), Some(listed)) => (url, format!("{CREDENTIAL_HOSTS},{listed}")),
        (Some(url), None) => (url, CREDENTIAL_HOSTS.into()),
        (None, _) => (get(other)?, ALL_HOSTS.into()),
    };
    Some(HttpProxy { url: url.into(), excludes })
}

#[cfg(test)]
mod tests {
    use hyper_util::client::proxy::matcher::Matcher;

    use super::*;

    const PROXY: &str = "http://proxy.test:3128";

    /// By the matcher that the client uses. Nothing is sent.
    fn is_proxied(variables: &[(&str, &str)], is_plain_http: bool, url: &str) -> bool {
        let variables =
            Vec::from_iter(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        let proxy = choose(&variables, is_plain_http).unwrap();
        Matcher::builder()
            .all(proxy.url)
            .no(proxy.excludes)
            .build()
            .intercept(&url.parse().unwrap())
            .is_some()
    }

    #[test]
    fn no_request_for_credentials_goes_to_a_proxy() {
        let hosts = [
            "169.254.169.254",
            "169.254.170.23",
            "[fd00:ec2::23]",
            "metadata.google.internal",
            "127.0.0.1:9",
        ];
        for name in ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY"] {
            for (host, is_plain_http) in hosts.into_iter().flat_map(|host| [(host, true), (host, false)]) {
                assert!(
                    !is_proxied(&[(name, PROXY)], is_plain_http, &format!("http://{host}/")),
                    "{name} {host}"
                );
            }
        }
    }

    #[test]
    fn the_bucket_itself_is_reached_as_the_variables_say() {
        assert!(is_proxied(&[("HTTPS_PROXY", PROXY)], false, "https://s3.test/"));
        assert!(is_proxied(&[("HTTP_PROXY", PROXY)], true, "http://s3.test/"));
        assert!(!is_proxied(&[("HTTP_PROXY", PROXY)], false, "https://s3.test/"));
        assert!(!is_proxied(&[("HTTPS_PROXY", PROXY), ("NO_PROXY", ".test")], false, "https://s3.test/"));
        assert_eq!(choose(&[], false), None);
    }
}
