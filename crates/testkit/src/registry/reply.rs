use std::ops::Range;

use serde_json::{Value, json};

use crate::{Blob, Headers};

/// A response before it is sent. `Content-Length` is added unless the headers settle the framing.
#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Headers,
    pub body: Blob,
    /// The part of `body` to send.
    pub range: Range<u64>,
}

impl Reply {
    pub fn new(status: u16, body: &str) -> Self {
        Self::of(&Blob::of(body.to_owned())).status(status)
    }

    /// A 200 with all of the blob.
    pub fn of(blob: &Blob) -> Self {
        Self { status: 200, headers: Headers::default(), body: blob.clone(), range: 0..blob.size() }
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self::new(status, &body.to_string()).header("content-type", "application/json")
    }

    pub fn error(status: u16, code: &str) -> Self {
        Self::json(status, &json!({ "errors": [{ "code": code, "message": "the registry says no" }] }))
    }

    pub fn redirect(location: &str) -> Self {
        Self::new(307, "").header("location", location)
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.set(name, value);
        self
    }

    pub fn without(mut self, header: &str) -> Self {
        self.headers.remove(header);
        self
    }

    /// The answer to a `Range` header. Like GCS, it refuses several ranges at once.
    pub fn ranged(blob: &Blob, header: Option<&str>) -> Self {
        let Some(header) = header else { return Self::of(blob) };
        match ranges(blob, header).as_deref() {
            Some([range]) if range.is_empty() => {
                Self::new(416, "").header("content-range", format!("bytes */{}", blob.size()))
            }
            Some([range]) => Self { range: range.clone(), ..Self::of(blob) }
                .status(206)
                .header("content-range", content_range(blob, range)),
            _ => Self::new(400, "bad range"),
        }
    }

    /// The `multipart/byteranges` answer, if the header asks for several ranges that the blob has.
    pub(super) fn multipart(blob: &Blob, header: Option<&str>) -> Option<Self> {
        const BOUNDARY: &str = "registry-boundary";
        let ranges = ranges(blob, header?).filter(|all| all.len() > 1 && !all.iter().any(Range::is_empty))?;
        let mut body = Vec::new();
        for range in ranges {
            let head = format!(
                "--{BOUNDARY}\r\nContent-Type: application/octet-stream\r\nContent-Range: {}\r\n\r\n",
                content_range(blob, &range)
            );
            body.extend([head.as_bytes(), &blob.slice(range), b"\r\n"].concat());
        }
        body.extend(format!("--{BOUNDARY}--\r\n").bytes());
        let content_type = format!("multipart/byteranges; boundary={BOUNDARY}");
        Some(Self::of(&Blob::of(body)).status(206).header("content-type", content_type))
    }
}

fn ranges(blob: &Blob, header: &str) -> Option<Vec<Range<u64>>> {
    let size = blob.size();
    let range = |spec: &str| match spec.trim().split_once('-')? {
        ("", count) => Some(size.saturating_sub(count.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => Some(first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1))),
    };
    header.strip_prefix("bytes=")?.split(',').map(range).collect()
}

fn content_range(blob: &Blob, range: &Range<u64>) -> String {
    format!("bytes {}-{}/{}", range.start, range.end - 1, blob.size())
}
