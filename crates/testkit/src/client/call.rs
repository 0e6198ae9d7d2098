use std::{
    io::{self, Read},
    net::SocketAddr,
};

use serde_json::Value;

use crate::{Blob, Connection, Headers, Response, headers::read_head};

/// One request. No redirect or challenge is followed.
#[derive(Clone, Debug)]
pub struct Call {
    pub address: SocketAddr,
    pub target: String,
    pub headers: Headers,
}

impl Call {
    pub fn new(address: SocketAddr, target: &str) -> Self {
        Self { address, target: target.into(), headers: Headers::default() }
            .header("host", &address.to_string())
    }

    /// Sets a header, in place of any of that name.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.set(name, value);
        self
    }

    pub fn range(self, range: &str) -> Self {
        self.header("range", &format!("bytes={range}"))
    }

    #[track_caller]
    pub fn get(&self) -> Answer {
        self.send("GET")
    }

    #[track_caller]
    pub fn head(&self) -> Answer {
        self.send("HEAD")
    }

    #[track_caller]
    pub fn send(&self, method: &str) -> Answer {
        self.try_send(method).expect("no whole answer")
    }

    pub fn try_send(&self, method: &str) -> io::Result<Answer> {
        self.try_open(method)?.answer()
    }

    /// Sends a GET and leaves the body unread.
    #[track_caller]
    pub fn open(&self) -> Response {
        self.try_open("GET").expect("no answer")
    }

    pub fn try_open(&self, method: &str) -> io::Result<Response> {
        Connection::open(self.address)?.send(method, self)
    }
}

/// A response that arrived whole.
#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Response {
    pub fn answer(mut self) -> io::Result<Answer> {
        let mut body = Vec::new();
        self.read_to_end(&mut body)?;
        Ok(Answer { status: self.status, headers: self.headers, body })
    }
}

impl Answer {
    /// The header's value, or nothing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_default()
    }

    pub fn cache_status(&self) -> &str {
        self.header("cache-status")
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The status, and the code in the OCI error body, which must be there.
    #[track_caller]
    pub fn error(&self) -> (u16, String) {
        let error = &self.json()["errors"][0];
        assert!(self.header("content-type").starts_with("application/json"), "{self:?}");
        assert!(error["message"].is_string() && error["code"].is_string(), "not an OCI error: {self:?}");
        (self.status, error["code"].as_str().unwrap().into())
    }

    /// The `Content-Range` and the bytes of each part of a `multipart/byteranges` body.
    #[track_caller]
    pub fn parts(&self) -> Vec<(String, Vec<u8>)> {
        let boundary =
            self.assert_status(206).header("content-type").split_once("multipart/byteranges; boundary=");
        let boundary = boundary.unwrap_or_else(|| panic!("not multipart: {self:?}")).1.trim_matches('"');
        let (mut rest, mut parts) = (&self.body[..], Vec::new());
        while rest.trim_ascii() != format!("--{boundary}--").as_bytes() {
            let head = String::from_utf8(read_head(&mut rest).expect("no closing boundary")).unwrap();
            assert!(head.trim_start().starts_with(&format!("--{boundary}\r\n")), "no boundary in {head:?}");
            let head = head.to_lowercase();
            let range = head.lines().find_map(|line| line.strip_prefix("content-range: ")).expect("no range");
            let numbers: Vec<usize> = range.split([' ', '-', '/']).filter_map(|it| it.parse().ok()).collect();
            parts.push((
                range.into(),
                rest.split_off(..=numbers[1] - numbers[0]).expect("a short part").into(),
            ));
        }
        parts
    }

    #[track_caller]
    pub fn assert_status(&self, status: u16) -> &Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    /// Asserts a 200 with exactly this content.
    #[track_caller]
    pub fn assert_is(&self, blob: &Blob) -> &Self {
        self.assert_status(200);
        assert!(self.body.len() as u64 == blob.size() && blob.has(0, &self.body), "not {blob:?}: {self:?}");
        self
    }
}

impl std::fmt::Debug for Answer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let start = &self.body[..self.body.len().min(400)];
        write!(f, "{} {:?}, {} bytes: {}", self.status, self.headers, self.body.len(), start.escape_ascii())
    }
}
