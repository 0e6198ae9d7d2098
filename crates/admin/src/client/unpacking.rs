//! The calls with which the agent unpacks the runtime's pulls.

use std::os::fd::OwnedFd;

use bytes::Bytes;
use http::Method;
use nearpull_oci::Digest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Client, DEADLINE, Error, Lines, MAX_ANSWER, REGISTRY_DEADLINE, broken, decode, encode, within};
use crate::{HeldPull, HoldId, LayerReader, LayerRequest, PullEvent, UnpackReadiness, UnpackRecord, route};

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

    /// Returns a blocking socket whose next byte is the layer's first, so that another process can read the layer
    /// with no copy through this one.
    pub async fn open_layer(&self, reader: LayerReader, digest: &Digest) -> Result<OwnedFd, Error> {
        let request = encode(&LayerRequest { reader, digest: digest.clone() })?;
        within(REGISTRY_DEADLINE, self.open_stream(route::LAYER, request)).await
    }

    async fn open_stream(&self, route: &str, body: Bytes) -> Result<OwnedFd, Error> {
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
        Ok(stream.into())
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
