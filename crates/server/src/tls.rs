//! TLS for the runtime, on the same port as plain HTTP, so that it can tell nearpull from whatever else may hold the port.

use std::{
    collections::HashMap,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nearpull_store::loopback;
use nearpull_upstream::{Error, SingleFlight};
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::Acceptor,
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tracing::warn;

const HANDSHAKE_RECORD: u8 = 0x16;
const LONGEST_HELLO: usize = 4096;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// The file is made anew if the cache is wiped.
const REREAD_AFTER: Duration = Duration::from_secs(1);
/// A disk that is slower than this does not hold up a pull, once the certificate has been read.
const DISK_TIMEOUT: Duration = Duration::from_millis(200);

pub struct LoopbackTls {
    cache_dir: PathBuf,
    recent: SingleFlight<IpAddr, Arc<ServerConfig>>,
    last_good: Mutex<HashMap<IpAddr, Arc<ServerConfig>>>,
}

/// Waits for a client's first bytes, and says whether they ask for TLS to an address. The certificate has no name, so a
/// client that asks for one, such as `localhost`, is answered in plain HTTP and falls back to that.
pub async fn is_wanted(stream: &TcpStream) -> bool {
    let mut first = [0];
    if stream.peek(&mut first).await.is_err() || first != [HANDSHAKE_RECORD] {
        return false;
    }
    let (mut hello, mut acceptor) = (vec![0; LONGEST_HELLO], Acceptor::default());
    let length = stream.peek(&mut hello).await.unwrap_or_default();
    acceptor.read_tls(&mut &hello[..length]).is_ok()
        && acceptor
            .accept()
            .is_ok_and(|hello| hello.is_none_or(|it| it.client_hello().server_name().is_none()))
}

impl LoopbackTls {
    pub fn new(cache_dir: PathBuf) -> Self {
        Self { cache_dir, recent: SingleFlight::default(), last_good: Mutex::default() }
    }

    /// A client whose handshake fails goes on to its next host, having sent nothing.
    pub async fn accept<'a>(&self, stream: &'a mut TcpStream) -> Option<TlsStream<&'a mut TcpStream>> {
        let address = stream.local_addr().ok()?.ip().to_canonical();
        let handshake = async { TlsAcceptor::from(self.config(address).await?).accept(stream).await.ok() };
        timeout(HANDSHAKE, handshake).await.ok()?
    }

    async fn config(&self, address: IpAddr) -> Option<Arc<ServerConfig>> {
        let (cache_dir, known) = (self.cache_dir.clone(), self.last_good.lock().get(&address).cloned());
        let read = || async move {
            let config = tokio::task::spawn_blocking(move || load(&cache_dir, address))
                .await
                .map_err(Error::broken)
                .flatten();
            Ok((config.inspect_err(|error| warn!(%error, "cannot serve TLS"))?, REREAD_AFTER))
        };
        let limit = if known.is_some() { DISK_TIMEOUT } else { HANDSHAKE };
        let Ok(Ok(config)) = timeout(limit, self.recent.get(address, read)).await else { return known };
        self.last_good.lock().insert(address, config.clone());
        Some(config)
    }
}

fn load(cache_dir: &Path, address: IpAddr) -> Result<Arc<ServerConfig>, Error> {
    let identity = loopback::identity(cache_dir, address).map_err(Error::broken)?;
    let certificate =
        CertificateDer::from_pem_slice(identity.certificate.as_bytes()).map_err(Error::broken)?;
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).map_err(Error::broken)?;
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions();
    let config = builder.and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate], key));
    config.map(Arc::new).map_err(Error::broken)
}
