//! One question to one node, over the peers' mutual TLS.

use std::{io, net::SocketAddr, sync::Arc};

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Secret;
use nearpull_admin::inspect::{Attention, Reason};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::certificates::PEER_NAME;

const MAX_ANSWER: usize = 16 << 20;
const LONGEST_COMPLAINT: usize = 300;

/// It keeps no connection, since a thousand idle ones would cost more than their handshakes.
pub struct Dialer(TlsConnector);

impl Dialer {
    pub fn new(secret: Secret) -> Result<Self, Box<dyn std::error::Error>> {
        let data = secret.data.unwrap_or_default();
        let pem = |key: &str| data.get(key).map(|value| &value.0[..]).ok_or(format!("it has no {key}"));
        let certificates = |pem| CertificateDer::pem_slice_iter(pem).flatten();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(pem("ca.crt")?));
        let (chain, key) = (certificates(pem("tls.crt")?), PrivateKeyDer::from_pem_slice(pem("tls.key")?)?);
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain.collect(), key)?;
        Ok(Self(Arc::new(config).into()))
    }

    /// The caller sets the deadline.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        address: SocketAddr,
        route: &str,
        question: &impl Serialize,
    ) -> Result<T, Attention> {
        let question = serde_json::to_vec(question).map_err(no_answer)?;
        let request =
            Request::post(route).header(header::HOST, PEER_NAME).body(Full::<Bytes>::from(question));
        let stream = TcpStream::connect(address).await;
        let stream = stream.map_err(|error| no_answer(format_args!("port {}: {error}", address.port())))?;
        let _ = stream.set_nodelay(true);
        let name = ServerName::try_from(PEER_NAME).map_err(no_answer)?;
        let stream = self.0.connect(name, stream).await.map_err(failed_handshake)?;

        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(no_answer)?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let (head, body) =
            sender.send_request(request.map_err(no_answer)?).await.map_err(no_answer)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await.map_err(no_answer)?.to_bytes();
        match head.status {
            StatusCode::OK => serde_json::from_slice(&body)
                .map_err(|error| no_answer(format_args!("its answer is not understood: {error}"))),
            StatusCode::NOT_FOUND => Err(Reason::AnotherVersion.because("it is too old to be asked")),
            _ => Err(no_answer(String::from_utf8_lossy(&body))),
        }
    }
}

fn no_answer(cause: impl ToString) -> Attention {
    Reason::NoAnswer.because(String::from_iter(cause.to_string().chars().take(LONGEST_COMPLAINT)))
}

/// What stops the guard's handshake stops those of the node's peers too.
fn failed_handshake(error: io::Error) -> Attention {
    match error.kind() {
        io::ErrorKind::InvalidData => Reason::CutOffFromPeers.because(format_args!("TLS failed: {error}")),
        _ => Reason::CutOffFromPeers.because("it hangs up, as it does until it has the peers' certificate"),
    }
}
