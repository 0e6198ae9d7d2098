//! TLS settings towards one server.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tracing::warn;

use crate::{Error, Host};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

/// Loaded on first use: it takes longer than all the rest of starting up.
static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        warn!("found no system CA certificates; install ca-certificates or set SSL_CERT_FILE");
    }
    roots
});

/// What a [`Host`]'s files hold. Comparing two shows a rotation.
#[derive(Clone, Default, PartialEq)]
pub struct Material {
    pub authorities: Vec<CertificateDer<'static>>,
    skip_verify: bool,
    pub client: Option<Arc<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>>,
}

fn misconfigured(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Misconfigured(format!("{}: {problem}", path.display()).into())
}

fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = fs::read(path).map_err(|error| misconfigured(path, error))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.as_bytes().to_vec())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all = CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| misconfigured(path, "it holds no PEM certificate"))
}

impl Material {
    /// Blocks.
    pub fn read(host: &Host) -> Result<Self, Error> {
        let read_client = |(cert, key): &(PathBuf, PathBuf)| {
            let key = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
                .map_err(|_| misconfigured(key, "it holds no PEM key"))?;
            Ok::<_, Error>(Arc::new((certificates(cert)?, key)))
        };
        Ok(Self {
            authorities: host
                .ca_files
                .iter()
                .map(|path| certificates(path))
                .collect::<Result<Vec<_>, _>>()?
                .concat(),
            skip_verify: host.skip_verify,
            client: host.client_cert.as_ref().map(read_client).transpose()?,
        })
    }

    pub fn has_client_cert(&self) -> bool {
        self.client.is_some()
    }

    pub fn without_client_cert(&self) -> Self {
        Self { client: None, ..self.clone() }
    }

    /// Blocks the first time.
    pub fn config(&self) -> Result<ClientConfig, Error> {
        let invalid = |error: &dyn std::fmt::Display| {
            Error::Misconfigured(format!("cannot set up TLS: {error}").into())
        };
        let verifier = if self.skip_verify {
            Verifier { chains: None, listed: Vec::new() }
        } else {
            let mut roots = SYSTEM_ROOTS.clone();
            roots.add_parsable_certificates(self.authorities.iter().cloned());
            let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), PROVIDER.clone()).build();
            Verifier {
                chains: Some(chains.map_err(|error| invalid(&error))?),
                listed: self.authorities.clone(),
            }
        };
        let builder =
            ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
        let builder = builder
            .map_err(|error| invalid(&error))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        match self.client.as_deref() {
            Some((chain, key)) => {
                builder.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(|error| invalid(&error))
            }
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

/// The usual verification, with two departures that container runtimes make too.
#[derive(Debug)]
struct Verifier {
    /// Absent for `skip_verify`.
    chains: Option<Arc<WebPkiServerVerifier>>,
    /// A server may present one of the operator's CA certificates as its own, which is what the common
    /// `openssl req -x509` recipe for a private registry makes.
    listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(chains) = &self.chains else { return Ok(ServerCertVerified::assertion()) };
        match chains.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            // "Other" is how a CA used as a leaf is reported. Its dates have been checked by then.
            Err(rustls::Error::InvalidCertificate(rustls::CertificateError::Other(_)))
                if self.listed.contains(leaf) =>
            {
                rustls::client::verify_server_name(&leaf.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
