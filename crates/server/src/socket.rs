//! What lies between hyper and a client's socket: `sendfile`, and a deadline for a client that stops reading.
//!
//! hyper has no `sendfile`. So a body gives it slices of a file's mapping, which hyper queues without
//! looking at them, and the socket sends each slice that it recognises from the file instead.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use nearpull_store::Blob;
use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
    time::{Sleep, sleep},
};

/// The files that hyper has slices of for one connection.
#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<Vec<Arc<Blob>>>>);

impl Files {
    pub fn announce(&self, blob: &Arc<Blob>) {
        let mut files = self.0.lock();
        if !files.iter().any(|known| Arc::ptr_eq(known, blob)) {
            files.push(blob.clone());
        }
    }

    fn locate(&self, slice: &[u8]) -> Option<(Arc<Blob>, u64)> {
        self.0.lock().iter().find_map(|blob| blob.locate(slice).map(|offset| (blob.clone(), offset)))
    }
}

macro_rules! read_from {
    ($field:ident) => {
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_read(cx, buffer)
        }
    };
}

macro_rules! write_vectored {
    () => {
        fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
        }

        fn is_write_vectored(&self) -> bool {
            true
        }
    };
}

pub struct ZeroCopy<'a> {
    pub stream: &'a mut TcpStream,
    pub files: Files,
}

impl ZeroCopy<'_> {
    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        mut send: impl FnMut(&TcpStream) -> rustix::io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.stream.try_io(Interest::WRITABLE, || Ok(send(self.stream)?)) {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                sent => return Poll::Ready(sent),
            }
        }
    }
}

impl AsyncRead for ZeroCopy<'_> {
    read_from!(stream);
}

impl AsyncWrite for ZeroCopy<'_> {
    write_vectored!();

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mapped =
            slices.iter().enumerate().find_map(|(index, slice)| Some((index, self.files.locate(slice)?)));
        match mapped {
            None => Pin::new(&mut self.stream).poll_write_vectored(cx, slices),
            Some((0, (blob, offset))) => self.poll_send(cx, |socket| {
                rustix::fs::sendfile(socket, &*blob, Some(&mut { offset }), slices[0].len())
            }),
            // MORE lets the headers share a packet with the start of the file.
            Some((index, _)) => self.poll_send(cx, |socket| {
                rustix::net::sendmsg(
                    socket,
                    &slices[..index],
                    &mut SendAncillaryBuffer::default(),
                    SendFlags::MORE | SendFlags::NOSIGNAL,
                )
            }),
        }
    }

    /// hyper flushes once it has written all that it queued.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.files.0.lock().clear();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Fails a write that the client has taken nothing of for too long.
pub struct WriteTimeout<S> {
    inner: S,
    limit: Duration,
    blocked: Option<Pin<Box<Sleep>>>,
}

impl<S: Unpin> WriteTimeout<S> {
    pub fn new(inner: S, limit: Duration) -> Self {
        Self { inner, limit, blocked: None }
    }

    fn watch<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = write(Pin::new(&mut self.inner), cx);
        if written.is_ready() {
            self.blocked = None;
            return written;
        }
        ready!(self.blocked.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx));
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the client has stopped reading")))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    read_from!(inner);
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    write_vectored!();

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.watch(cx, |inner, cx| inner.poll_write_vectored(cx, slices))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.watch(cx, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.watch(cx, AsyncWrite::poll_shutdown)
    }
}
