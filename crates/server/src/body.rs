//! Bodies, of responses and of the few requests that have one.

use std::{
    collections::VecDeque,
    fmt::{Display, Write},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http::{HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use nearpull_cache::{BlobBody, Error, Piece};
use serde::{Serialize, de::DeserializeOwned};

use crate::socket::Files;

pub type Body = UnsyncBoxBody<Bytes, Error>;
pub type Response = http::Response<Body>;

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain; charset=utf-8";

/// How much of a file goes into one frame for `sendfile`. It costs no memory.
const MAPPED_PIECE: u64 = 4 << 20;
const LARGE_PIECE: usize = 1 << 20;
const LONGEST_REQUEST: usize = 4 << 20;
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A stretch of a blob response.
pub enum Part {
    Text(String),
    Blob(BlobBody),
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn streamed(pieces: impl Stream<Item = Result<Bytes, Error>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}

pub fn respond(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json(value: &impl Serialize) -> Response {
    match serde_json::to_vec(value) {
        Ok(bytes) => respond(StatusCode::OK, JSON, whole(bytes)),
        Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, whole(error.to_string())),
    }
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, String> {
    let body = tokio::time::timeout(REQUEST_TIMEOUT, Limited::new(body, LONGEST_REQUEST).collect()).await;
    let body = body.map_err(|late| late.to_string())?.map_err(|error| error.to_string())?;
    serde_json::from_slice(&body.to_bytes()).map_err(|error| error.to_string())
}

/// Sets a header from text that is known to fit one.
pub fn set(response: &mut Response, name: impl header::IntoHeaderName, value: impl Display) {
    let mut text = String::with_capacity(128);
    let _ = write!(text, "{value}");
    if let Ok(value) = HeaderValue::from_str(&text) {
        response.headers_mut().insert(name, value);
    }
}

/// The bytes of `parts`, one after another, by `sendfile` where the connection has `files`. `on_piece` hears of the
/// length of each piece of a blob.
pub fn blob(parts: Vec<Part>, files: Option<Files>, on_piece: impl FnMut(usize) + Send + 'static) -> Body {
    let state = (VecDeque::from(parts), files, on_piece, 0);
    streamed(stream::try_unfold(state, |(mut parts, files, mut on_piece, last)| async move {
        // hyper would send many large pieces to a fast reader in one turn, and small requests would wait.
        if last >= LARGE_PIECE {
            tokio::task::yield_now().await;
        }
        let piece = loop {
            match parts.pop_front() {
                None => return Ok(None),
                Some(Part::Text(text)) => break text.into(),
                Some(Part::Blob(mut body)) => {
                    if let Some(piece) = next_frame(&mut body, files.as_ref()).await? {
                        on_piece(piece.len());
                        parts.push_front(Part::Blob(body));
                        break piece;
                    }
                }
            }
        };
        let length = piece.len();
        Ok(Some((piece, (parts, files, on_piece, length))))
    }))
}

#[expect(
    unsafe_code,
    reason = "hyper has no sendfile, so a file passes through it as a slice of its mapping"
)]
async fn next_frame(body: &mut BlobBody, files: Option<&Files>) -> Result<Option<Bytes>, Error> {
    let Some(files) = files else { return body.next().await };
    let (blob, span) = match body.next_piece(MAPPED_PIECE).await? {
        Some(Piece::File(blob, span)) => (blob, span),
        Some(Piece::Bytes(bytes)) => return Ok(Some(bytes)),
        None => return Ok(None),
    };
    let unreadable = |error| Error::broken(format_args!("cannot read the cached blob: {error}"));

    files.announce(&blob);
    // SAFETY: the frame goes straight to hyper, which is set to queue frames without looking at them, and from there
    // to the socket that owns `files`, which sends an announced file's slices by `sendfile`.
    match unsafe { blob.map(span.clone()) } {
        Some(slice) => Ok(Some(slice)),
        None => blob.read(span).await.map(Some).map_err(unreadable),
    }
}
