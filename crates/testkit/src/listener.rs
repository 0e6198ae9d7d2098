use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::OwnedFd,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A port that refuses connections until something listens on it, and that no other test is given meanwhile.
pub struct Port {
    /// Bound with `SO_REUSEADDR` but not listening, which servers can bind beside and `bind(0)` avoids.
    socket: OwnedFd,
    address: SocketAddr,
    queued: Vec<TcpStream>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_on(Ipv4Addr::LOCALHOST.into())
    }

    pub fn reserve_on(ip: IpAddr) -> Self {
        Self::at(SocketAddr::new(ip, 0))
    }

    pub(crate) fn at(address: SocketAddr) -> Self {
        let socket = bind(address);
        let address = net::getsockname(&socket).unwrap().try_into().unwrap();
        Self { socket, address, queued: Vec::new() }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Drops connection attempts, as a firewall does, by filling an accept queue that nobody empties.
    pub fn black_hole(&mut self) {
        net::listen(&self.socket, 0).unwrap();
        self.queued.push(TcpStream::connect(self.address).unwrap());
        while let Ok(stream) = TcpStream::connect_timeout(&self.address, Duration::from_millis(100)) {
            self.queued.push(stream);
        }
    }
}

fn bind(address: SocketAddr) -> OwnedFd {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &address).unwrap();
    socket
}

/// Serves each connection on a thread. Dropping it closes the port and every connection.
pub(crate) struct Listener {
    socket: TcpListener,
    acceptor: Option<JoinHandle<()>>,
    connections: Arc<Mutex<HashMap<usize, Arc<TcpStream>>>>,
}

impl Listener {
    pub(crate) fn start(port: &Port, serve: impl Fn(&TcpStream) + Send + Sync + 'static) -> Self {
        let socket = TcpListener::from(bind(port.address));
        net::listen(&socket, 4096).unwrap();
        let connections = Arc::new(Mutex::new(HashMap::new()));
        let (accepting, open, serve) = (socket.try_clone().unwrap(), connections.clone(), Arc::new(serve));
        let acceptor = thread::spawn(move || {
            for (id, stream) in accepting.incoming().map_while(Result::ok).map(Arc::new).enumerate() {
                open.lock().insert(id, stream.clone());
                let (open, serve) = (open.clone(), serve.clone());
                thread::spawn(move || {
                    let _ = stream.set_nodelay(true);
                    serve(&stream);
                    open.lock().remove(&id);
                });
            }
        });
        Self { socket, acceptor: Some(acceptor), connections }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        let _ = self.acceptor.take().map(JoinHandle::join);
        for stream in self.connections.lock().values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
