//! Opening a connection: name, guard, proxy, TLS.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use http::Uri;
use hyper_util::{
    client::legacy::connect::{Connected, Connection, HttpConnector, dns::Name, proxy::Tunnel},
    rt::TokioIo,
};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
};
use tokio_rustls::TlsConnector;
use tower_service::Service;

use crate::{
    Backlog, Error, Proxies, Url,
    address_filter::{self, Denied, Trust},
    backlog::Watched,
    error::with_causes,
    tls::Material,
};

type Pending<T, E> = Pin<Box<dyn Future<Output = Result<T, E>> + Send>>;

/// All that decides how one server, and whatever it points to, is connected to.
pub struct Connector {
    /// Absent for peers, each of which the operator or the cluster has named.
    pub home: Option<Url>,
    /// The operator named this server, rather than a request.
    pub is_configured: bool,
    /// Whether its name has turned out to be on loopback.
    pub is_local: AtomicBool,
    pub own: Vec<SocketAddr>,
    pub proxies: Proxies,
    pub timeout: Duration,
    pub material: Material,
    pub tls: OnceCell<Arc<ClientConfig>>,
    /// The name to expect in the certificate, if not the URL's host.
    pub server_name: Option<&'static str>,
}

impl Connector {
    fn is_home(&self, url: &Url) -> bool {
        self.home.as_ref().is_none_or(|home| url.same_origin(home))
    }

    fn trust(&self, url: &Url) -> Trust {
        match self.is_configured {
            true if self.is_home(url) => Trust::Configured,
            true if self.home.as_ref().is_some_and(Url::is_loopback) || self.is_local.load(Relaxed) => {
                Trust::Loopback
            }
            _ => Trust::None,
        }
    }

    fn check(&self, url: &Url, address: SocketAddr, trust: Trust) -> Result<(), Error> {
        let forbid = |why: Denied| Error::Forbidden(format!("will not connect to {url}: {why}").into());
        address_filter::check(address, trust, &self.own).map_err(forbid)
    }

    /// What can be told of `url` before it is resolved, which is all there is to tell behind a proxy.
    pub fn check_name(&self, url: &Url) -> Result<(), Error> {
        address_filter::evident_ip(url.host())
            .map_or(Ok(()), |ip| self.check(url, (ip, url.port()).into(), self.trust(url)))
    }

    pub async fn connect(self: Arc<Self>, url: Url) -> Result<Stream, Error> {
        let stream = tokio::time::timeout(self.timeout, self.open(&url)).await;
        let late = || {
            unreachable(
                &url,
                format_args!("no connection within {}", humantime::format_duration(self.timeout)),
            )
        };
        stream.map_err(|_| late())?
    }

    async fn open(&self, url: &Url) -> Result<Stream, Error> {
        let Some(proxy) = self.proxies.intercept(url) else {
            return self.secure(url, self.dial(url, self.trust(url)).await?).await;
        };
        let proxy_url = Url::new(proxy.uri().clone());
        let proxy_url =
            proxy_url.ok_or_else(|| Error::Misconfigured("a proxy must be http:// or https://".into()))?;
        let to_proxy = self.secure(&proxy_url, self.dial(&proxy_url, Trust::Configured).await?).await?;
        if !url.is_tls() {
            return Ok(Stream { is_proxied: true, ..to_proxy });
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), Ready(Some(to_proxy)));
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        let stream = tunnel.call(url.uri().clone()).await;
        let refused =
            |error| unreachable(url, format_args!("the proxy {proxy_url}: {}", with_causes(&error)));
        self.secure(url, stream.map_err(refused)?).await
    }

    async fn dial(&self, url: &Url, trust: Trust) -> Result<Stream, Error> {
        let addresses = tokio::net::lookup_host((url.host(), url.port())).await;
        let addresses: Vec<SocketAddr> = addresses.map_err(|error| unreachable(url, error))?.collect();
        addresses.iter().try_for_each(|address| self.check(url, *address, trust))?;
        if self.is_home(url) {
            self.is_local.store(addresses.iter().all(|address| address.ip().is_loopback()), Relaxed);
        }

        // hyper's dialler races the two address families. It is given exactly the addresses checked.
        let mut dialler = HttpConnector::new_with_resolver(Ready(Some(addresses.into_iter())));
        dialler.enforce_http(false);
        dialler.set_nodelay(true);
        dialler.set_connect_timeout(Some(self.timeout));
        let socket = dialler.call(url.uri().clone()).await;
        let socket = socket.map_err(|error| unreachable(url, with_causes(&error)))?.into_inner();

        // Only now does it show that an address is one of this machine's, where a wildcard listener is ours.
        if let (Ok(local), Ok(remote)) = (socket.local_addr(), socket.peer_addr())
            && local.ip() == remote.ip()
            && self.own.iter().any(|own| own.ip().is_unspecified() && own.port() == remote.port())
        {
            self.check(url, (Ipv4Addr::LOCALHOST, remote.port()).into(), trust)?;
        }
        let (socket, backlog) = Watched::new(socket);
        Ok(Stream::new(socket, backlog))
    }

    async fn secure(&self, url: &Url, stream: Stream) -> Result<Stream, Error> {
        if !url.is_tls() {
            return Ok(stream);
        }
        let build = || {
            let material = self.material.clone();
            async {
                tokio::task::spawn_blocking(move || material.config().map(Arc::new))
                    .await
                    .map_err(Error::broken)?
            }
        };
        let config = self.tls.get_or_try_init(build).await?.clone();
        let name = ServerName::try_from(self.server_name.unwrap_or(url.host()).to_owned());
        let name = name.map_err(|error| unreachable(url, error))?;
        let tls = TlsConnector::from(config).connect(name, stream.io.into_inner()).await;
        tls.map(|tls| Stream::new(tls, stream.backlog)).map_err(|error| {
            let advice = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => "; a private CA goes in ca_files",
                Some(rustls::Error::InvalidMessage(_)) => {
                    "; a plain-HTTP registry needs url = \"http://...\""
                }
                _ => "",
            };
            unreachable(url, format_args!("TLS: {error}{advice}"))
        })
    }
}

fn unreachable(url: &Url, cause: impl std::fmt::Display) -> Error {
    Error::Unreachable(format!("cannot connect to {url}: {cause}").into())
}

/// A [`Connector`] in the form that hyper's client takes.
#[derive(Clone)]
pub struct Connect(pub Arc<Connector>);

impl Service<Uri> for Connect {
    type Response = Stream;
    type Error = Error;
    type Future = Pending<Stream, Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connector = self.0.clone();
        Box::pin(async { connector.connect(Url::new(uri).ok_or_else(|| Error::broken("not a URL"))?).await })
    }
}

/// A service that answers one call with what it was given: a resolver or a connector whose work is done.
#[derive(Clone)]
struct Ready<T>(Option<T>);

macro_rules! ready_for {
    ($($request:ty),+) => {$(
        impl<T> Service<$request> for Ready<T> {
            type Response = T;
            type Error = io::Error;
            type Future = std::future::Ready<io::Result<T>>;

            fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn call(&mut self, _: $request) -> Self::Future {
                std::future::ready(self.0.take().ok_or(io::ErrorKind::NotConnected.into()))
            }
        }
    )+};
}

ready_for!(Name, Uri);

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Stream {
    io: TokioIo<Box<dyn Io>>,
    /// Requests on it are for a proxy to forward.
    is_proxied: bool,
    backlog: Backlog,
}

impl Stream {
    fn new(io: impl Io + 'static, backlog: Backlog) -> Self {
        Self { io: TokioIo::new(Box::new(io)), is_proxied: false, backlog }
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_proxied).extra(self.backlog.clone())
    }
}

impl hyper::rt::Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl hyper::rt::Write for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
