use std::io::{self, BufRead};

use crate::{Headers, headers::read_head};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Token,
    Manifest,
    Blob,
    Cdn,
    Tags,
    Referrers,
    Other,
}

/// An entry in the registry's log.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and query, as sent.
    pub target: String,
    pub headers: Headers,
    pub body: String,
    /// The client's port, which tells connections apart.
    pub connection: u16,
    /// Whose login or token it carried.
    pub user: Option<String>,
    /// What it was answered.
    pub status: u16,
}

impl Request {
    pub(crate) fn read(reader: &mut impl BufRead, connection: u16) -> io::Result<Self> {
        // A TLS hello has no blank line to wait for.
        if reader.fill_buf()?.first().is_some_and(|byte| !byte.is_ascii_uppercase()) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let head = read_head(reader)?;
        let mut fields = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut fields);
        parsed.parse(&head).map_err(io::Error::other)?;
        let headers = Headers::parsed(parsed.headers);
        let mut body = vec![0; headers.content_length().unwrap_or(0) as usize];
        reader.read_exact(&mut body)?;
        let target = parsed.path.unwrap_or_default();
        // A proxy passes the whole URL on.
        let target =
            target.strip_prefix("http://").and_then(|rest| Some(&rest[rest.find('/')?..])).unwrap_or(target);
        Ok(Self {
            method: parsed.method.unwrap_or_default().into(),
            target: target.into(),
            headers,
            body: String::from_utf8_lossy(&body).into(),
            connection,
            user: None,
            status: 0,
        })
    }

    pub fn path(&self) -> &str {
        self.target.split_once('?').map_or(&self.target, |(path, _)| path)
    }

    /// A parameter of the query, or of a posted form.
    pub fn parameter(&self, name: &str) -> Option<String> {
        self.parameters(name).next()
    }

    pub(super) fn parameters(&self, name: &str) -> impl Iterator<Item = String> {
        let query = self.target.split_once('?').map_or("", |(_, query)| query);
        let pairs =
            form_urlencoded::parse(query.as_bytes()).chain(form_urlencoded::parse(self.body.as_bytes()));
        pairs.filter(move |(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    pub fn authorization(&self) -> Option<&str> {
        self.headers.get("authorization")
    }

    pub fn kind(&self) -> Kind {
        self.route().0
    }

    /// The kind, the repository and the last segment.
    pub(super) fn route(&self) -> (Kind, &str, &str) {
        let mut segments = self.path().rsplitn(3, '/');
        let [last, noun, front] = [(); 3].map(|()| segments.next().unwrap_or_default());
        match (front.strip_prefix("/v2/"), noun) {
            (Some(repository), "manifests") => (Kind::Manifest, repository, last),
            (Some(repository), "blobs") => (Kind::Blob, repository, last),
            (Some(repository), "tags") => (Kind::Tags, repository, last),
            (Some(repository), "referrers") => (Kind::Referrers, repository, last),
            (None, "signed") => (Kind::Cdn, front.trim_start_matches('/'), last),
            (None, "") if last == "token" => (Kind::Token, "", last),
            _ => (Kind::Other, "", last),
        }
    }
}
