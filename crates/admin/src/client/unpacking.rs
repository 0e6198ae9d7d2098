//! The calls with which the agent unpacks the runtime's pulls.

use std::{os::fd::OwnedFd, path::PathBuf};

use bytes::Bytes;
use http::Method;
use nearpull_oci::Digest;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::{Client, DEADLINE, Error, Lines, MAX_ANSWER, REGISTRY_DEADLINE, broken, decode, encode, within};
use crate::{
    ArchiveRequest, FACTS_HEADER, HoldId, IncompleteImage, LayerOffer, LayerRequest, LayerStream, PullEvent,
    Renewal, UnpackReadiness, UnpackRecord, route, time_to_move,
};

impl Client {
    pub async fn watch_pulls(&self) -> Result<Pulls, Error> {
        let answer = within(DEADLINE, self.send(Method::GET, route::PULLS, Bytes::new())).await?;
        Ok(Pulls(Lines::new(answer)))
    }

    pub async fn renew_hold(&self, id: &HoldId, stays_open: bool) -> Result<(), Error> {
        self.put(route::RENEW, &Renewal { id: id.clone(), stays_open }).await
    }

    pub async fn release_hold(&self, id: &HoldId) -> Result<(), Error> {
        self.put(route::RELEASE, id).await
    }

    pub async fn open_layer(&self, request: &LayerRequest) -> Result<LayerStream, Error> {
        within(REGISTRY_DEADLINE, self.open_stream(route::LAYER, encode(request)?)).await
    }

    pub async fn layer_file(&self, request: &LayerRequest) -> Result<PathBuf, Error> {
        let deadline = REGISTRY_DEADLINE + time_to_move(request.size.unwrap_or_default());
        let call =
            async { self.send(Method::POST, route::LAYER_FILE, encode(request)?).await?.bytes().await };
        decode(&within(deadline, call).await?)
    }

    pub async fn offer_layers(&self, offers: &[LayerOffer]) -> Result<(), Error> {
        self.put(route::OFFERS, &offers).await
    }

    /// A blocking socket, on which the chunks of the archive that `request` has asked for are to be written.
    pub async fn open_archive(&self, request: &ArchiveRequest) -> Result<OwnedFd, Error> {
        let head = format!(
            "POST {}?{} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n",
            route::ARCHIVE,
            request.number
        );
        within(DEADLINE, async {
            let mut stream = self.connect().await?;
            stream.write_all(head.as_bytes()).await.map_err(broken)?;
            blocking(stream)
        })
        .await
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
        let head = String::from_utf8_lossy(&head);
        let facts = head.lines().find_map(|line| line.strip_prefix(FACTS_HEADER)?.strip_prefix(':'));
        Ok(LayerStream { bytes: blocking(stream)?, facts: decode(facts.unwrap_or("{}").as_bytes())? })
    }

    pub async fn report_readiness(&self, readiness: &UnpackReadiness) -> Result<(), Error> {
        self.put(route::UNPACK_READINESS, readiness).await
    }

    pub async fn report_unpacked(&self, record: &UnpackRecord) -> Result<(), Error> {
        self.put(route::UNPACKED, record).await
    }
}

fn blocking(stream: UnixStream) -> Result<OwnedFd, Error> {
    let stream = stream.into_std().map_err(broken)?;
    stream.set_nonblocking(false).map_err(broken)?;
    Ok(stream.into())
}

/// The pulls that the proxy holds for this agent. Dropping it releases them all.
pub struct Pulls(Lines);

impl Pulls {
    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<PullEvent, Error> {
        decode(&within(DEADLINE, self.0.next()).await?)
    }
}
