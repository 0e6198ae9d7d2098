//! Manifests and blobs as HTTP, for clients and peers alike.

use std::ops::Range;

use http::{HeaderName, HeaderValue, StatusCode, header, request::Parts};
use nearpull_cache::{BlobAnswer, BlobBody, BlobContent, ManifestAnswer};
use nearpull_oci::{ByteRange, ContentRange, Digest, ErrorCode};

use crate::{
    body::{self, Part, Response, respond, set, whole},
    failure,
    socket::Files,
};

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");
const OCTETS: &str = "application/octet-stream";

pub fn ranges_of(request: &Parts) -> Vec<ByteRange> {
    let header = request.headers.get(header::RANGE).and_then(|header| header.to_str().ok());
    header.map(ByteRange::parse).unwrap_or_default()
}

pub fn manifest_response(answer: &ManifestAnswer) -> Response {
    let mut response =
        Response::new(whole(answer.manifest.as_ref().map(|it| it.bytes().clone()).unwrap_or_default()));
    set(&mut response, header::CONTENT_TYPE, &answer.media_type);
    set(&mut response, CONTENT_DIGEST, &answer.digest);
    response.headers_mut().insert(header::CONTENT_LENGTH, answer.size.into());
    response
}

pub fn blob_headers(digest: &Digest, length: Option<u64>, body: body::Body) -> Response {
    let mut response = respond(StatusCode::OK, OCTETS, body);
    set(&mut response, CONTENT_DIGEST, digest);
    response.headers_mut().insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    response.headers_mut().extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
    response
}

pub fn blob_response(
    digest: &Digest,
    answer: BlobAnswer,
    files: Option<Files>,
    on_piece: impl FnMut(usize) + Send + 'static,
) -> Response {
    let size = answer.size.unwrap_or_default();
    let (parts, length, described_by) = match answer.content {
        BlobContent::Whole(bytes) => {
            return blob_headers(digest, answer.size, body::blob(vec![Part::Blob(bytes)], files, on_piece));
        }
        BlobContent::Multipart { content_type, length, body } => {
            (vec![Part::Blob(body)], length, (header::CONTENT_TYPE, content_type))
        }
        BlobContent::Ranges(ranges) if ranges.len() > 1 => {
            // No blob can hold its own digest, so that is a boundary that no part holds.
            let boundary = &digest.hex()[..64];
            let (parts, length) = multipart(ranges, size, boundary);
            (
                parts,
                Some(length),
                (header::CONTENT_TYPE, format!("multipart/byteranges; boundary={boundary}")),
            )
        }
        BlobContent::Ranges(mut ranges) => {
            let Some((span, bytes)) = ranges.pop() else {
                let message = "the range lies outside the blob";
                let mut response =
                    failure::error(StatusCode::RANGE_NOT_SATISFIABLE, ErrorCode::SizeInvalid, message);
                set(&mut response, header::CONTENT_RANGE, ContentRange { span: None, size });
                return response;
            };
            let (length, range) = (span.end - span.start, ContentRange { span: Some(span), size });
            (vec![Part::Blob(bytes)], Some(length), (header::CONTENT_RANGE, range.to_string()))
        }
    };
    let mut response = blob_headers(digest, length, body::blob(parts, files, on_piece));
    *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    set(&mut response, described_by.0, described_by.1);
    response
}

/// The body of a `multipart/byteranges` response, and its length.
fn multipart(ranges: Vec<(Range<u64>, BlobBody)>, size: u64, boundary: &str) -> (Vec<Part>, u64) {
    let end = format!("\r\n--{boundary}--\r\n");
    let (mut parts, mut length) = (Vec::new(), end.len() as u64);
    for (span, bytes) in ranges {
        let (line_end, range) =
            (if parts.is_empty() { "" } else { "\r\n" }, ContentRange { span: Some(span.clone()), size });
        let head =
            format!("{line_end}--{boundary}\r\nContent-Type: {OCTETS}\r\nContent-Range: {range}\r\n\r\n");
        length += head.len() as u64 + (span.end - span.start);
        parts.extend([Part::Text(head), Part::Blob(bytes)]);
    }
    parts.push(Part::Text(end));
    (parts, length)
}
