//! Passing the listeners to the next process. It gets copies: both accept until the old one is told to stop,
//! and if the new one fails, nothing has been lost.
//!
//! The exchange is one message, a JSON list with the sockets attached. Old and new versions meet here.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    path::Path,
    time::Duration,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::{Deserialize, Serialize};

use crate::listener::{Listener, Role};

pub const SOCKET: &str = "handover.sock";
const MOST_LISTENERS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Offer {
    role: Role,
    wanted: SocketAddr,
}

pub fn send(successor: impl AsFd, listeners: &[Listener]) -> io::Result<()> {
    let offers: Vec<Offer> = listeners.iter().map(|it| Offer { role: it.role, wanted: it.wanted }).collect();
    let sockets: Vec<BorrowedFd<'_>> = listeners.iter().map(|listener| listener.socket.as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_LISTENERS))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !attached.push(SendAncillaryMessage::ScmRights(&sockets)) {
        return Err(io::Error::other("there are too many listeners"));
    }
    rustix::net::sendmsg(
        successor,
        &[IoSlice::new(&serde_json::to_vec(&offers)?)],
        &mut attached,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

pub fn receive(cache_dir: &Path) -> io::Result<Vec<Listener>> {
    let path = cache_dir.join("run").join(SOCKET);
    let at_path = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    let predecessor = UnixStream::connect(&path).map_err(at_path)?;
    predecessor.set_read_timeout(Some(TIMEOUT))?;

    let (mut message, mut space) =
        (vec![0; 16 << 10], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_LISTENERS))]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(
        &predecessor,
        &mut [IoSliceMut::new(&mut message)],
        &mut attached,
        RecvFlags::CMSG_CLOEXEC,
    );
    let length = received.map_err(|_| at_path(io::Error::other("the nearpull there does not answer")))?.bytes;
    let offers: Vec<Offer> =
        serde_json::from_slice(&message[..length]).map_err(|error| at_path(error.into()))?;

    let sockets = attached
        .drain()
        .filter_map(|part| if let RecvAncillaryMessage::ScmRights(fds) = part { Some(fds) } else { None });
    let listener = |(offer, socket): (Offer, std::os::fd::OwnedFd)| {
        Listener::new(offer.role, Some(offer.wanted), socket.into(), "handed over")
    };
    offers.into_iter().zip(sockets.flatten()).map(listener).collect()
}
