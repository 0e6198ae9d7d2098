//! The calls with which the agent unpacks the runtime's pulls.

use std::path::PathBuf;

use bytes::Bytes;
use http::Method;
use nearpull_oci::Digest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Client, DEADLINE, Error, Lines, MAX_ANSWER, REGISTRY_DEADLINE, broken, decode, encode, within};
use crate::{
    HeldPull, HoldId, IncompleteImage, LayerRequest, LayerStream, PullEvent, UNCACHED_HEADER,
    UnpackReadiness, UnpackRecord, route,
};

impl Client {
    pub async fn watch_pulls(&self) -> Result<Pulls, Error> {
        let answer = within(DEADLINE, self.send(Method::GET, route::PULLS, Bytes::new())).await?;
        Ok(Pulls(Lines::new(answer)))
    }

    pub async fn renew_hold(&self, id: &HoldId) -> Result<(), Error> {
        self.put(route::RENEW, id).await
    }

    pub async fn release_hold(&self, id: &HoldId) -> Result<(), Error> {
        self.put(route::RELEASE, id).await
    }

    pub async fn open_layer(&self, request: &LayerRequest) -> Result<LayerStream, Error> {
        within(REGISTRY_DEADLINE, self.open_stream(route::LAYER, encode(request)?)).await
    }

    pub async fn layer_file(&self, request: &LayerRequest) -> Result<PathBuf, Error> {
        self.ask_registry(route::LAYER_FILE, request).await
    }

    pub async fn check_layer_access(&self, request: &LayerRequest) -> Result<(), Error> {
        self.ask_registry(route::LAYER_ACCESS, request).await
    }

    pub async fn damaged(&self) -> Result<Vec<Digest>, Error> {
        self.get(route::DAMAGED).await
    }

    pub async fn report_incomplete(&self, images: &[IncompleteImage]) -> Result<(), Error> {
        self.put(route::INCOMPLETE, &images).await
    }

    async fn open_stream(&self, route: &str, body: Bytes) -> Result<LayerStream, Error> {
        // With HTTP/1.0 the answer is never chunked, and the proxy takes no further request on the connection.
        let request = format!("POST {route} HTTP/1.0\r\ncontent-length: {}\r\n\r\n", body.len());
        let mut stream = self.connect().await?;
        stream.write_all(&[request.as_bytes(), &body].concat()).await.map_err(broken)?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_ANSWER {
            head.push(stream.read_u8().await.map_err(broken)?);
        }
        if !head.starts_with(b"HTTP/1.0 200 ") {
            let mut failure = Vec::new();
            stream.take(MAX_ANSWER as u64).read_to_end(&mut failure).await.map_err(broken)?;
            return Err(Error::Failed(decode(&failure)?));
        }
        let stream = stream.into_std().map_err(broken)?;
        stream.set_nonblocking(false).map_err(broken)?;
        Ok(LayerStream {
            bytes: stream.into(),
            is_only_copy: String::from_utf8_lossy(&head).contains(UNCACHED_HEADER),
        })
    }

    pub async fn report_readiness(&self, readiness: &UnpackReadiness) -> Result<(), Error> {
        self.put(route::UNPACK_READINESS, readiness).await
    }

    pub async fn report_unpacked(&self, record: &UnpackRecord) -> Result<(), Error> {
        self.put(route::UNPACKED, record).await
    }
}

/// The pulls that the proxy holds for this agent. Dropping it releases them all.
pub struct Pulls(Lines);

impl Pulls {
    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<HeldPull, Error> {
        loop {
            if let PullEvent::Held(pull) = decode(&within(DEADLINE, self.0.next()).await?)? {
                return Ok(pull);
            }
        }
    }
}
