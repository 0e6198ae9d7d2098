//! Mutual TLS between nodes, and requests over it. No credential of a registry ever travels this way.

use std::{
    net::SocketAddr,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use nearpull_oci::Registry;
use rustls::{ClientConfig, RootCertStore, ServerConfig, server::WebPkiClientVerifier};

use crate::{
    Attempt, Error, Host, Proxies, Request, Response, Tuning, Url,
    connect::Connector,
    tls::{Material, PROVIDER},
    transport::{Exchange, Transport},
};

/// Every node's certificate has this name, so that one Secret serves them all wherever they are.
const NAME: &str = "nearpull-peer";

/// What `ca.crt`, `tls.crt` and `tls.key` hold.
#[derive(PartialEq)]
pub struct PeerFiles(Material);

impl PeerFiles {
    /// Blocks.
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let client_cert = Some((dir.join("tls.crt"), dir.join("tls.key")));
        Material::read(&Host { ca_files: vec![dir.join("ca.crt")], client_cert, ..Host::default() }).map(Self)
    }
}

/// This node's identity among its peers, as a server and as a client. Only the cluster's own CA is trusted.
pub struct PeerLink {
    pub server: Arc<ServerConfig>,
    pub expires: Option<SystemTime>,
    transport: Transport,
}

impl PeerLink {
    pub fn new(PeerFiles(material): &PeerFiles, tuning: Tuning) -> Result<Self, Error> {
        let invalid = |error: &dyn std::fmt::Display| {
            Error::Misconfigured(format!("the peer certificate: {error}").into())
        };
        let (chain, key) = material.client.as_deref().ok_or_else(|| invalid(&"there is none"))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(material.authorities.iter().cloned());
        let roots = Arc::new(roots);

        let callers = WebPkiClientVerifier::builder_with_provider(roots.clone(), PROVIDER.clone()).build();
        let callers = callers.map_err(|error| invalid(&error))?;
        let configs = || {
            let versions = [&rustls::version::TLS13];
            let server =
                ServerConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(&versions)?;
            let mut server =
                server.with_client_cert_verifier(callers).with_single_cert(chain.clone(), key.clone_key())?;
            // A resumed session would outlast its certificate.
            server.send_tls13_tickets = 0;
            let client =
                ClientConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(&versions)?;
            Ok((
                server,
                client.with_root_certificates(roots).with_client_auth_cert(chain.clone(), key.clone_key())?,
            ))
        };
        let (server, client) = configs().map_err(|error: rustls::Error| invalid(&error))?;

        let connector = Connector {
            home: None,
            is_configured: true,
            is_local: false.into(),
            own: Vec::new(),
            proxies: Proxies::default(),
            timeout: tuning.connect_timeout,
            material: Material::default(),
            tls: Arc::new(client).into(),
            server_name: Some(NAME),
        };
        let leaf = chain.first().and_then(|leaf| x509_parser::parse_x509_certificate(leaf).ok());
        let expires = leaf.and_then(|(_, leaf)| leaf.validity().not_after.timestamp().try_into().ok());
        let expires = expires.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        Ok(Self {
            server: Arc::new(server),
            expires,
            transport: Transport::new(connector, true, Arc::default(), tuning, None),
        })
    }

    /// The caller sets the deadline.
    pub async fn post(
        &self,
        peer: SocketAddr,
        path: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response, Error> {
        self.send(Exchange { headers, body, ..Exchange::new(Method::POST, url(peer, path)?) }).await
    }

    /// Sends a request of the pull API. The caller sets the deadline.
    pub async fn pull(
        &self,
        peer: SocketAddr,
        registry: &Registry,
        request: &Request,
    ) -> Result<Response, Error> {
        let ns =
            form_urlencoded::Serializer::new(String::new()).append_pair("ns", registry.as_str()).finish();
        let url = url(peer, &format!("/v2{}?{ns}", request.path()))?;
        self.send(Exchange { headers: request.headers.clone(), ..Exchange::new(Method::GET, url) }).await
    }

    async fn send(&self, exchange: Exchange) -> Result<Response, Error> {
        // Who is reachable is the roster's business.
        let response = self.transport.once(&Exchange { attempt: Attempt::Retry, ..exchange.clone() }).await?;
        let is_answer = response.status.is_success() || response.status == StatusCode::RANGE_NOT_SATISFIABLE;
        if is_answer { Ok(response) } else { Err(response.into_error(&exchange.url).await) }
    }
}

fn url(peer: SocketAddr, path: &str) -> Result<Url, Error> {
    Url::parse(&format!("https://{peer}{path}"))
        .ok_or_else(|| Error::broken(format_args!("{peer} makes no valid URL")))
}
