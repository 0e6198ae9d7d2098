//! What the two mock servers share. Their tasks end with the test's runtime.

use std::{
    convert::Infallible,
    io,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, TryStreamExt};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};

pub type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

pub fn serve<S, A, F>(
    mut accept: impl FnMut(&mut Context<'_>) -> Poll<io::Result<(S, A)>> + Send + 'static,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = Reply> + Send + 'static,
{
    tokio::spawn(async move {
        while let Ok((stream, _)) = std::future::poll_fn(&mut accept).await {
            let answer = answer.clone();
            let service = service_fn(move |request| answer(request).map(Ok::<_, Infallible>));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
}

pub async fn read_json(body: Incoming) -> Value {
    let bytes = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}

pub fn reply(status: u16, body: &impl Serialize) -> Reply {
    let body = Full::from(serde_json::to_string(body).unwrap() + "\n");
    Response::builder().status(status).body(body.boxed_unsync()).unwrap()
}

pub fn streamed(lines: impl Stream<Item = Result<Bytes, Infallible>> + Send + 'static) -> Reply {
    Response::new(StreamBody::new(lines.map_ok(Frame::data)).boxed_unsync())
}
