//! An anonymous pull by `oci-client`, which shares no code with the proxy and so none of its errors.

use std::fs;

use nearpull_oci::{Accept, ImageRef, Reference};
use nearpull_upstream::{BaseUrl, RegistrySettings};
use oci_client::{
    Client,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    secrets::RegistryAuth,
};

/// The manifest's bytes, or `None` if this client cannot fetch them. It knows nothing of path prefixes or of the
/// certificates in containerd's hosts directory.
pub async fn manifest(image: &ImageRef, base: &BaseUrl, settings: &RegistrySettings) -> Option<Vec<u8>> {
    // `oci-client` panics on a machine with no CA certificates, or with no default TLS provider.
    if base.root != "/v2" || rustls_native_certs::load_native_certs().certs.is_empty() {
        return None;
    }
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let certificate =
        |file| Some(Certificate { encoding: CertificateEncoding::Pem, data: fs::read(file).ok()? });
    let client = Client::try_from(ClientConfig {
        protocol: if base.origin.is_tls() { ClientProtocol::Https } else { ClientProtocol::Http },
        accept_invalid_certificates: settings.host.skip_verify,
        extra_root_certificates: settings.host.ca_files.iter().filter_map(certificate).collect(),
        connect_timeout: Some(settings.tuning.connect_timeout),
        ..ClientConfig::default()
    })
    .ok()?;

    let (registry, repository) = (image.name.registry.to_string(), image.name.repository.to_string());
    let mut reference = match &image.reference {
        Reference::Tag(tag) => oci_client::Reference::with_tag(registry, repository, tag.to_string()),
        Reference::Digest(digest) => {
            oci_client::Reference::with_digest(registry, repository, digest.to_string())
        }
    };
    reference.set_mirror_registry(base.origin.uri().authority()?.to_string());
    let accept = Accept::anything();
    let accept = [accept.as_str()];
    let pull = client.pull_manifest_raw(&reference, &RegistryAuth::Anonymous, &accept);
    let (bytes, _) = tokio::time::timeout(settings.tuning.answer_timeout, pull).await.ok()?.ok()?;
    Some(bytes.into())
}
