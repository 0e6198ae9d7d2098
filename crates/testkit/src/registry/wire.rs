//! HTTP/1.1 by hand, since a library would not cut, stall or spoil a response at a chosen byte.

use std::{
    io::{self, BufReader, ErrorKind, Read, Write},
    mem,
    net::TcpStream,
    thread,
};

use rustls::{ServerConnection, StreamOwned};

use super::{
    State,
    throttle::{self, Throttle},
    transfers::Transfer,
};
use crate::{Excess, Fault, Kind, Reply, Request, blob};

const TRICKLE_BYTES_A_SECOND: u64 = 5;
/// Bytes that wait in a sender's buffer have not crossed a real link, but here they count as if they had.
const SEND_BUFFER_ON_A_SLOW_LINK: usize = 128 << 10;

pub(super) fn serve(state: &State, stream: &TcpStream) {
    let port = stream.peer_addr().map_or(0, |address| address.port());
    if state.link.is_some() || state.options.connection_rate.is_some() {
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(stream, SEND_BUFFER_ON_A_SLOW_LINK);
    }
    // Any error ends the connection, which is all that a fault or a client that has gone calls for.
    let _ = match state.options.tls.clone() {
        Some(tls) => converse(state, StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), port),
        None => converse(state, ZeroCopy(stream), port),
    };
}

/// Sends generated content by `sendfile`, which leaves the machine's cores to what a benchmark measures.
struct ZeroCopy<'a>(&'a TcpStream);

impl Read for ZeroCopy<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for ZeroCopy<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((file, mut offset)) = blob::locate(bytes) else { return self.0.write(bytes) };
        Ok(rustix::fs::sendfile(self.0, file, Some(&mut offset), bytes.len())?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn converse(state: &State, stream: impl Read + Write, port: u16) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut handshake = state.options.handshake;
    loop {
        let mut request = Request::read(&mut stream, port)?;
        request.user = state.access.lock().user(&request);
        thread::sleep(mem::take(&mut handshake));
        let (reply, faults, transfer) = decide(state, &request);
        request.status = reply.status;
        state.log.lock().push(request.clone());
        thread::sleep(state.options.latency);
        Exchange { state, stream: stream.get_mut(), request: &request, faults, transfer }.send(reply)?;
        if request.headers.get("connection") == Some("close") {
            return Ok(());
        }
    }
}

/// The reply, the faults that act on it, and its place among the transfers if it carries a blob's bytes.
fn decide<'a>(state: &'a State, request: &Request) -> (Reply, Vec<Fault>, Option<Transfer<'a>>) {
    let reply = state.answer(request);
    let is_transfer = request.method == "GET" && is_blob_content(request, &reply);
    let transfer = is_transfer.then(|| state.transfers.begin(state.options.transfer_limit));
    let refusal = |status| Reply::error(status, "TOOMANYREQUESTS");
    match transfer.transpose() {
        Ok(transfer) => {
            let (reply, faults) = state.script.lock().apply(request, reply);
            let transfer = transfer.filter(|_| is_blob_content(request, &reply));
            (reply, faults, transfer)
        }
        Err(Excess::Status(status)) => (refusal(status), Vec::new(), None),
        Err(Excess::RetryAfter(seconds)) => (refusal(429).header("retry-after", seconds), Vec::new(), None),
        Err(Excess::Close | Excess::Queue) => (refusal(503), vec![Fault::Close], None),
    }
}

fn is_blob_content(request: &Request, reply: &Reply) -> bool {
    matches!(request.kind(), Kind::Blob | Kind::Cdn) && reply.status < 300
}

struct Exchange<'a, S> {
    state: &'a State,
    stream: &'a mut S,
    request: &'a Request,
    faults: Vec<Fault>,
    transfer: Option<Transfer<'a>>,
}

impl<S: Read + Write> Exchange<'_, S> {
    fn send(mut self, mut reply: Reply) -> io::Result<()> {
        if self.transfer.is_some() {
            thread::sleep(self.state.options.first_byte);
        }
        let mut rate = self.state.options.connection_rate;
        for fault in &mut self.faults {
            match *fault {
                Fault::Hang => return stall(self.stream),
                Fault::Close => return Err(ErrorKind::ConnectionAborted.into()),
                Fault::Hold(ref gate) => gate.pass(),
                Fault::Delay(delay) => thread::sleep(delay),
                Fault::CutAfter(count) => *fault = Fault::CutAt(reply.range.start + count),
                Fault::Throttle(bytes_a_second) => rate = Some(bytes_a_second),
                _ => {}
            }
        }
        let chunked = reply.headers.get("transfer-encoding").is_some();
        if !chunked && reply.headers.content_length().is_none() {
            reply.headers.set("content-length", reply.range.end - reply.range.start);
        }
        self.stream
            .write_all(reply.headers.after(&format!("HTTP/1.1 {} Scripted", reply.status)).as_bytes())?;
        for fault in &self.faults {
            if let Fault::LateBody(delay) = fault {
                self.stream.flush()?;
                thread::sleep(*delay);
            }
        }
        if self.request.method != "HEAD" {
            self.send_body(&reply, rate.map(Throttle::new), chunked)?;
        }
        self.stream.flush()
    }

    fn send_body(&mut self, reply: &Reply, throttle: Option<Throttle>, chunked: bool) -> io::Result<()> {
        let trickle = Throttle::new(TRICKLE_BYTES_A_SECOND);
        let mut throttles: Vec<_> = throttle.iter().chain(&self.state.link).collect();
        let digest = is_blob_content(self.request, reply).then(|| self.request.route().2);
        let (mut at, mut paid_until) = (reply.range.start, 0);
        while at < reply.range.end {
            let mut end = reply.range.end;
            let mut flipped = None;
            for fault in &self.faults {
                match *fault {
                    Fault::CutAt(offset)
                    | Fault::StallAt(offset)
                    | Fault::TrickleAt(offset)
                    | Fault::FlipAt(offset)
                    | Fault::HoldAt(offset, _)
                        if offset > at =>
                    {
                        end = end.min(offset);
                    }
                    Fault::CutAt(_) => return Err(ErrorKind::ConnectionAborted.into()),
                    Fault::StallAt(_) => return stall(self.stream),
                    Fault::TrickleAt(offset) if offset == at => throttles.push(&trickle),
                    Fault::FlipAt(offset) if offset == at => flipped = Some([!reply.body.chunk(at..end)[0]]),
                    Fault::HoldAt(offset, ref gate) if at == offset.max(reply.range.start) => gate.pass(),
                    _ => {}
                }
            }
            let end = end.min(at + throttle::step(&throttles));
            let chunk = flipped.as_ref().map_or(reply.body.chunk(at..end), |byte| byte);
            if paid_until <= at {
                paid_until = self
                    .state
                    .options
                    .burst
                    .map_or(at + chunk.len() as u64, |burst| reply.range.end.min(at + burst));
                throttle::carry(&throttles, (paid_until - at) as usize);
            }
            if let Some(digest) = digest {
                self.state.transfers.note_sent(digest, chunk.len());
            }
            at += chunk.len() as u64;
            if at == reply.range.end {
                // A client that has the last byte may ask again at once, and must find room.
                self.transfer = None;
            }
            if chunked {
                self.stream
                    .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())?;
            } else {
                self.stream.write_all(chunk)?;
            }
        }
        if chunked { self.stream.write_all(b"0\r\n\r\n") } else { Ok(()) }
    }
}

/// Waits for the client to give up.
fn stall(stream: &mut impl Read) -> io::Result<()> {
    io::copy(stream, &mut io::sink())?;
    Err(ErrorKind::ConnectionAborted.into())
}
