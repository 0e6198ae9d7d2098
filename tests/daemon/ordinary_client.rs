//! `oci-client`, which shares no code with nearpull or the test kit, pulls through the proxy.

use nearpull_testkit::{Authority, Daemon, Finish, Image, KIB, MIB, PATIENCE, Port, When, media};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol, ImageData},
    errors::OciDistributionError,
    secrets::RegistryAuth,
};

use crate::scene::*;

/// Pulls `team/app:v1` for this machine's platform, with the proxy as the registry's mirror.
async fn pull(daemon: &Daemon, auth: &RegistryAuth) -> Result<ImageData, OciDistributionError> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let client = Client::try_from(ClientConfig {
        protocol: ClientProtocol::Http,
        // A proxy of its own that nothing goes through, in place of any that the environment names.
        http_proxy: Some(format!("http://{}", daemon.address())),
        no_proxy: Some("127.0.0.1".into()),
        read_timeout: Some(PATIENCE),
        ..ClientConfig::default()
    })?;
    let mut reference = Reference::with_tag(HOST.into(), APP.into(), "v1".into());
    reference.set_mirror_registry(daemon.address().to_string());
    client.pull(&reference, auth, vec![media::OCI_LAYER]).await
}

#[track_caller]
fn assert_is(pulled: &ImageData, image: &Image) {
    assert_eq!(pulled.digest.as_deref(), Some(image.manifest.digest()));
    assert!(pulled.config.data == image.config.bytes());
    assert_eq!(pulled.layers.len(), image.layers.len());
    assert!(image.layers.iter().all(|layer| pulled.layers.iter().any(|pulled| pulled.data == layer.bytes())));
}

#[tokio::test]
async fn it_pulls_a_public_image_cold_and_then_with_the_registry_stopped() {
    let (registry, image) = (hub(), Image::new(&[3 * MIB, KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    let daemon = nearpull(&registry).start();

    assert_is(&pull(&daemon, &RegistryAuth::Anonymous).await.unwrap(), &image);

    daemon.wait_until_stored(HOST, image.blobs());
    registry.stop();
    assert_is(&pull(&daemon, &RegistryAuth::Anonymous).await.unwrap(), &image);
}

#[tokio::test]
async fn it_pulls_a_private_image_only_with_a_token() {
    let registry = hub();
    let image = push_private_image(&registry);
    let daemon = nearpull(&registry).start();
    let token = RegistryAuth::Bearer(registry.bearer(Some("alice"), APP).replace("Bearer ", ""));

    assert_is(&pull(&daemon, &token).await.unwrap(), &image);

    let refused = pull(&daemon, &RegistryAuth::Anonymous).await.err();
    assert!(matches!(refused, Some(OciDistributionError::UnauthorizedError { .. })), "{refused:?}");
}

/// On a machine with no CA certificates it would panic, so there doctor does without it.
#[test]
fn doctor_makes_its_direct_pull_with_it() {
    let (authority, closed) = (Authority::generate(), Port::reserve());
    for (system_roots, agent) in [(authority.file(), "oci-client"), ("/dev/null".into(), "nearpull")] {
        let registry = hub();
        let image = push_image(&registry, &[KIB]);
        let setup = (nearpull(&registry).env("SSL_CERT_FILE", system_roots))
            .set("listen", closed.address().to_string())
            .set("runtime.host_root", "absent");
        let mut doctor = setup.program();
        doctor.args(["doctor", "registry.test/team/app:v1", "--config"]).arg(setup.config_file());

        let output = doctor.arg("--cache-dir").arg(setup.cache_dir()).finish();

        assert!(String::from_utf8_lossy(&output.stdout).contains(image.digest()), "{output:?}");
        let [get] = registry.requests(When::manifests().method("GET")).try_into().unwrap();
        assert!(get.headers.get("user-agent").unwrap().starts_with(agent), "{get:?}");
    }
}
