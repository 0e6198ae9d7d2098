//! From settings and environment variables to a client. Nothing here sends a request.

use std::{fs, str::FromStr, sync::Arc, time::Duration};

use http::HeaderValue;
use object_store::{
    BackoffConfig, Certificate, ClientOptions, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder,
    multipart::MultipartStore,
};

use crate::{Error, Problem, Settings, settings::Service};

/// One quick retry, for a pooled connection that the server has just closed. A pull has other sources to go to.
const RETRY: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(10),
        max_backoff: Duration::from_millis(20),
        base: 2.0,
    },
    max_retries: 1,
    retry_timeout: Duration::from_millis(500),
};

/// The endings of the variables that go into a header or a URL, where object_store panics on a stray character.
const SINGLE_WORDS: [&str; 7] =
    ["_KEY_ID", "_TOKEN", "_REGION", "_ACCOUNT_NAME", "_ENDPOINT", "_ENDPOINT_URL", "_ENDPOINT_URL_S3"];

/// A variable behind this is for the bucket alone. Credential plug-ins read the usual names too, and keys that are
/// meant for the bucket would replace the identity that they get from the node.
const OWN: &str = "NEARPULL_BUCKET_";

pub trait Client: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Client for T {}

/// Blocks, to read certificates.
pub fn connect(settings: &Settings, variables: &[(String, String)]) -> Result<Arc<dyn Client>, Error> {
    let agent = HeaderValue::from_static(concat!("nearpull/", env!("CARGO_PKG_VERSION")));
    let is_plain_http = settings.endpoint.as_ref().is_some_and(|it| it.is_plain_http());
    // Callers have deadlines of their own. object_store's would cover a whole layer.
    let mut options = ClientOptions::new()
        .with_user_agent(agent)
        .with_timeout_disabled()
        .with_pool_idle_timeout(Duration::from_secs(15))
        .with_allow_http(is_plain_http);
    if let Some(proxy) = crate::http_proxy::choose(variables, is_plain_http) {
        options = options.with_proxy_url(proxy.url).with_proxy_excludes(proxy.excludes);
    }
    for file in &settings.ca_files {
        let pem = fs::read(file).map_err(|error| misconfigured(file.display(), error))?;
        let bundle =
            Certificate::from_pem_bundle(&pem).map_err(|error| misconfigured(file.display(), error))?;
        options = bundle.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    // The HTTP client refuses a system with no roots, even where it has no use for them.
    build(settings, variables, options.clone())
        .or_else(|_| build(settings, variables, options.with_no_system_certificates(true)))
}

fn misconfigured(what: impl std::fmt::Display, why: impl std::fmt::Display) -> Error {
    Error::new(Problem::Misconfigured, format_args!("{what}: {why}"))
}

fn build(
    settings: &Settings,
    variables: &[(String, String)],
    options: ClientOptions,
) -> Result<Arc<dyn Client>, Error> {
    let (name, endpoint) = (&settings.url.name, settings.endpoint.as_ref().map(|it| it.0.clone()));
    let client = match settings.url.service {
        Service::S3 => {
            let mut builder = AmazonS3Builder::new().with_client_options(options).with_retry(RETRY);
            let endpoint = endpoint.map(|endpoint| (AmazonS3ConfigKey::S3Endpoint, endpoint));
            for (key, value) in keys(variables, "AWS_")?.into_iter().chain(endpoint) {
                builder = builder.with_config(key, value);
            }
            builder.with_bucket_name(name).build().map(|client| Arc::new(client) as Arc<dyn Client>)
        }
        Service::Google => {
            let mut builder = GoogleCloudStorageBuilder::new().with_client_options(options).with_retry(RETRY);
            for (key, value) in keys(variables, "GOOGLE_")? {
                builder = builder.with_config(key, value);
            }
            if let Some(endpoint) = endpoint {
                builder = builder.with_base_url(&endpoint);
            }
            builder.with_bucket_name(name).build().map(|client| Arc::new(client) as Arc<dyn Client>)
        }
        Service::Azure => {
            let mut builder = MicrosoftAzureBuilder::new().with_client_options(options).with_retry(RETRY);
            for (key, value) in keys(variables, "AZURE_")? {
                builder = builder.with_config(key, value);
            }
            if let Some(endpoint) = endpoint {
                builder = builder.with_endpoint(endpoint);
            }
            builder.with_container_name(name).build().map(|client| Arc::new(client) as Arc<dyn Client>)
        }
    };
    client.map_err(|error| Error::new(Problem::Misconfigured, Error::from(error)))
}

/// The variables that object_store's `from_env` would take, without the line feed that a Secret's value often has.
fn keys<K: FromStr>(variables: &[(String, String)], prefix: &str) -> Result<Vec<(K, String)>, Error> {
    let mut keys = Vec::new();
    let own = variables.iter().filter_map(|(name, value)| Some((name.strip_prefix(OWN)?, value)));
    // A session token belongs to its own key.
    let has_own_key = own.clone().any(|(name, _)| name == "AWS_ACCESS_KEY_ID");
    let shared = variables.iter().map(|(name, value)| (name.as_str(), value));
    let shared = shared.filter(|(name, _)| !has_own_key || *name != "AWS_SESSION_TOKEN");
    for (name, value) in shared.chain(own).filter(|(name, _)| name.starts_with(prefix)) {
        let (Ok(key), value) = (name.to_ascii_lowercase().parse(), value.trim()) else { continue };
        if SINGLE_WORDS.iter().any(|end| name.ends_with(end)) && !value.bytes().all(|b| b.is_ascii_graphic())
        {
            return Err(misconfigured(name, "it holds a space, a line break or a character outside ASCII"));
        } else if !value.is_empty() {
            keys.push((key, value.into()));
        }
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Names the client that would be used. It is never asked anything.
    fn client(url: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        let settings = Settings {
            url: url.parse().unwrap(),
            endpoint: "http://127.0.0.1:1".parse().ok(),
            private: false,
            timeout: Duration::ZERO,
            ca_files: Vec::new(),
        };
        let variables: Vec<_> = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        connect(&settings, &variables).map(|client| client.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn each_scheme_takes_its_own_clouds_variables() {
        let account =
            r#"{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}"#;
        let variables = [
            ("AWS_ACCESS_KEY_ID", "id\n"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("GOOGLE_SERVICE_ACCOUNT_KEY", account),
            ("AZURE_STORAGE_ACCOUNT_NAME", "team"),
            ("AZURE_STORAGE_ACCOUNT_KEY", "c2VjcmV0"),
        ];
        for (url, kind) in
            [("s3://images/a", "AmazonS3"), ("gs://images", "Google"), ("az://images", "Azure")]
        {
            let client = client(url, &variables).unwrap();
            assert!(client.contains(kind) && client.contains("images"), "{client}");
        }
    }

    #[test]
    fn the_buckets_own_variables_come_last_and_take_no_other_keys_token() {
        let variables = [
            ("NEARPULL_BUCKET_AWS_ACCESS_KEY_ID", "own"),
            ("AWS_ACCESS_KEY_ID", "a"),
            ("AWS_SESSION_TOKEN", "b"),
        ];
        let keys =
            keys::<String>(&variables.map(|(name, value)| (name.into(), value.into())), "AWS_").unwrap();
        assert_eq!(keys, ["a", "own"].map(|value| ("aws_access_key_id".to_owned(), value.to_owned())));
    }

    #[test]
    fn half_a_credential_is_named_and_not_shown() {
        for (url, variable, named) in [
            ("s3://images", ("AWS_SECRET_ACCESS_KEY", "hunter2"), "AccessKeyId"),
            ("s3://images", ("AWS_ACCESS_KEY_ID", "hunter2\nmore"), "AWS_ACCESS_KEY_ID"),
            ("az://images", ("AZURE_STORAGE_ACCOUNT_KEY", "hunter2"), "Account"),
        ] {
            let error = client(url, &[variable]).unwrap_err();
            assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
        }
    }
}
