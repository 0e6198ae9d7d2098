use std::{
    cell::RefCell,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    ops::Range,
    time::Instant,
};

use rustix::net::{RecvFlags, recv};

use crate::{Blob, Call, Headers, PATIENCE, headers::read_head};

/// An HTTP/1.1 connection with no response pending.
pub struct Connection(BufReader<Socket>);

/// A stream whose reads fail once it has been silent, or has only trickled, for [`PATIENCE`].
struct Socket {
    stream: TcpStream,
    deadline: Option<Instant>,
    /// When a request was last sent or [`PROGRESS`] last made, and the bytes that have come since.
    progress: (Instant, usize),
}

const PROGRESS: usize = 16 << 10;

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(deadline) = self.deadline {
            let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
            self.stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        }
        let count = match self.stream.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.deadline.is_some() => {
                return Err(ErrorKind::TimedOut.into());
            }
            count => count?,
        };
        self.progress.1 += count;
        if self.progress.1 >= PROGRESS {
            self.progress = (Instant::now(), 0);
        } else if self.progress.0.elapsed() > PATIENCE {
            return Err(io::Error::new(ErrorKind::TimedOut, "the response only trickles"));
        }
        Ok(count)
    }
}

impl Connection {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(Socket { stream, deadline: None, progress: (Instant::now(), 0) })))
    }

    /// Reads fail with `TimedOut` from then on.
    pub fn until(mut self, deadline: Instant) -> Self {
        self.0.get_mut().deadline = Some(deadline);
        self
    }

    pub fn socket(&self) -> &TcpStream {
        &self.0.get_ref().stream
    }

    pub fn send(self, method: &str, call: &Call) -> io::Result<Response> {
        self.socket()
            .write_all(call.headers.after(&format!("{method} {} HTTP/1.1", call.target)).as_bytes())?;
        self.receive(method)
    }

    /// Reads the head of the response to a request that has been written.
    pub fn receive(mut self, method: &str) -> io::Result<Response> {
        self.0.get_mut().progress = (Instant::now(), 0);
        let head = read_head(&mut self.0)?;
        let mut fields = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut fields);
        parsed.parse(&head).map_err(io::Error::other)?;
        let headers = Headers::parsed(parsed.headers);
        let framing = match headers.content_length() {
            _ if method == "HEAD" => Framing::Length(0),
            Some(length) => Framing::Length(length),
            None if headers.get("transfer-encoding").is_some() => Framing::Chunk(0),
            None => Framing::UntilClose,
        };
        Ok(Response {
            status: parsed.code.unwrap_or_default(),
            headers,
            received: 0,
            framing,
            connection: self,
        })
    }

    /// The next line that is not blank.
    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        while line.trim().is_empty() {
            if self.0.read_line(&mut line)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(line)
    }
}

/// How the end of the body is known, with the bytes that are left.
enum Framing {
    Length(u64),
    Chunk(u64),
    UntilClose,
}

/// A response whose body is still on the wire. One that is cut short fails with `UnexpectedEof` after a FIN,
/// and with `ConnectionReset` after an RST.
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    /// Bytes of the body read so far.
    pub received: u64,
    framing: Framing,
    connection: Connection,
}

impl Response {
    pub fn cache_status(&self) -> &str {
        self.headers.get("cache-status").unwrap_or_default()
    }

    /// Reads on until `end` bytes of the blob have come. Wrong bytes are `InvalidData`.
    pub fn verify_to(&mut self, blob: &Blob, end: u64) -> io::Result<()> {
        if self.status != 200 {
            return Err(io::Error::other(format!("status {} for {blob:?}", self.status)));
        }
        self.verify_part(blob, 0..end)
    }

    /// The same for a body that begins at the start of `part`.
    pub(super) fn verify_part(&mut self, blob: &Blob, part: Range<u64>) -> io::Result<()> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 256 << 10]));
        BUFFER.with_borrow_mut(|buffer| {
            while part.start + self.received < part.end {
                let offset = part.start + self.received;
                let room = buffer.len().min((part.end - offset) as usize);
                let count = self.read(&mut buffer[..room])?;
                if count == 0 || !blob.has(offset, &buffer[..count]) {
                    return Err(io::Error::new(ErrorKind::InvalidData, format!("not {blob:?} at {offset}")));
                }
            }
            Ok(())
        })
    }

    /// Reads the rest, which must be the rest of the blob, and gives the connection back for another request.
    pub fn verify(mut self, blob: &Blob) -> io::Result<Connection> {
        self.verify_to(blob, blob.size())?;
        match self.read(&mut [0])? {
            0 => Ok(self.connection),
            _ => Err(io::Error::new(ErrorKind::InvalidData, format!("more bytes than {blob:?}"))),
        }
    }

    /// Has the kernel drop the rest of a 200 uncopied, so that a benchmark measures the server alone.
    pub fn skip(mut self) -> io::Result<Connection> {
        let (200, Framing::Length(length)) = (self.status, self.framing) else {
            return Err(io::Error::other("not a 200 with a length"));
        };
        let buffered = self.connection.0.buffer().len();
        self.connection.0.consume(buffered);
        let mut left = length as usize - buffered;
        // Never written to: it only tells the kernel how much to drop.
        let mut room = Vec::<u8>::with_capacity(left.min(16 << 20));
        while left > 0 {
            match recv(self.connection.socket(), room.spare_capacity_mut(), RecvFlags::TRUNC)?.1 {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                dropped => left -= dropped,
            }
        }
        Ok(self.connection)
    }

    /// Discards the rest, and gives the connection back for another request.
    pub(super) fn finish(mut self) -> io::Result<Connection> {
        self.drain().map(|_| self.connection)
    }

    /// Discards the rest.
    pub fn drain(&mut self) -> io::Result<u64> {
        io::copy(self, &mut io::sink())
    }
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Framing::Chunk(0) = self.framing {
            self.framing =
                match u64::from_str_radix(self.connection.line()?.trim(), 16).map_err(io::Error::other)? {
                    0 => self.connection.0.skip_until(b'\n').map(|_| Framing::Length(0))?,
                    size => Framing::Chunk(size),
                };
        }
        let count = match &mut self.framing {
            Framing::Length(0) => 0,
            Framing::UntilClose => self.connection.0.read(buffer)?,
            Framing::Length(left) | Framing::Chunk(left) => {
                let count = (&mut self.connection.0).take(*left).read(buffer)?;
                if count == 0 && !buffer.is_empty() {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                *left -= count as u64;
                count
            }
        };
        self.received += count as u64;
        Ok(count)
    }
}
