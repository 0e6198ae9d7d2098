use std::{
    io::{self, BufReader},
    net::{SocketAddr, TcpStream},
    sync::Arc,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::respond;
use crate::{Authority, Port, Request, listener::Listener};

/// A node's peer port, with real mutual TLS and scripted answers.
pub struct SimulatedNode {
    _listener: Listener,
}

impl SimulatedNode {
    /// `answer` is given the last part of the path and the question. `None` is a 404.
    pub fn start(
        address: SocketAddr,
        peers: &Authority,
        answer: impl Fn(&str, &str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let tls = peers.server_named(&["nearpull-peer"], Some(peers));
        Self {
            _listener: Listener::start(&Port::at(address), move |client| drop(serve(client, &tls, &answer))),
        }
    }

    /// It accepts connections and says nothing, as a node does whose daemon hangs.
    pub fn silent(address: SocketAddr) -> Self {
        let listen = |mut client: &TcpStream| drop(io::copy(&mut client, &mut io::sink()));
        Self { _listener: Listener::start(&Port::at(address), listen) }
    }
}

fn serve(
    client: &TcpStream,
    tls: &Arc<ServerConfig>,
    answer: &impl Fn(&str, &str) -> Option<String>,
) -> io::Result<()> {
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), client));
    let request = Request::read(&mut stream, 0)?;
    let body = answer(request.path().rsplit('/').next().unwrap(), &request.body);
    respond(stream.get_mut(), if body.is_some() { 200 } else { 404 }, &body.unwrap_or_default())
}
