//! The calls of the runtime's image service (CRI `runtime.v1`) that warming and the account of pulls need.
//!
//! The messages are written out here, with only the fields in use, so that building needs no `protoc`.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use nearpull_oci::{Digest, ImageRef};
use prost::Message;
use tonic::{Code, Request, Status, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;

const STATUS_DEADLINE: Duration = Duration::from_secs(10);
/// The bytes come from the cache, so this is for unpacking.
const PULL_DEADLINE: Duration = Duration::from_secs(30 * 60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the runtime at {}: {cause}", socket.display())]
    Connect { socket: PathBuf, cause: String },
    #[error("the runtime did not answer {method} within {} s", deadline.as_secs())]
    Timeout { method: &'static str, deadline: Duration },
    #[error("the runtime failed {method}: {}", status.message())]
    Failed { method: &'static str, status: Status },
}

/// An image that the runtime has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredImage {
    /// Its tags and digests.
    pub names: Vec<ImageRef>,
    pub size: u64,
}

impl StoredImage {
    /// Names such as `<none>@<none>` are left out.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a String>, size: u64) -> Self {
        Self { names: names.into_iter().filter_map(|name| name.parse().ok()).collect(), size }
    }
}

/// A container runtime's socket. Each call connects anew, so a restart of the runtime needs no care.
#[derive(Clone, Debug)]
pub struct Runtime {
    socket: PathBuf,
}

impl Runtime {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// A runtime makes its socket anew each time that it starts.
    pub fn started(&self) -> Option<SystemTime> {
        self.socket.metadata().and_then(|it| it.modified()).ok()
    }

    /// The manifest digests by which the runtime knows `image`, or `None` if it does not have it.
    pub async fn image_digests(&self, image: &ImageRef) -> Result<Option<Vec<Digest>>, Error> {
        let status = match self.call::<ImageStatusResponse>("ImageStatus", Some(image), STATUS_DEADLINE).await
        {
            Err(Error::Failed { status, .. }) if status.code() == Code::NotFound => return Ok(None),
            other => other?,
        };
        let digest = |name: &String| name.rsplit_once('@')?.1.parse().ok();
        Ok(status.image.map(|image| image.repo_digests.iter().filter_map(digest).collect()))
    }

    pub async fn images(&self) -> Result<Vec<StoredImage>, Error> {
        let list: ListImagesResponse = self.call("ListImages", None, STATUS_DEADLINE).await?;
        let describe =
            |image: &Image| StoredImage::new(image.repo_tags.iter().chain(&image.repo_digests), image.size);
        Ok(list.images.iter().map(describe).collect())
    }

    /// Pulls and unpacks `image` as the kubelet would for a pod with no pull secret. Its size adds `more_time`.
    pub async fn pull(&self, image: &ImageRef, more_time: Duration) -> Result<(), Error> {
        self.call("PullImage", Some(image), PULL_DEADLINE + more_time).await
    }

    async fn call<R>(
        &self,
        method: &'static str,
        image: Option<&ImageRef>,
        deadline: Duration,
    ) -> Result<R, Error>
    where
        R: Message + Default + 'static,
    {
        let call = async {
            let endpoint = Endpoint::from_shared(format!("unix://{}", self.socket.display()));
            let channel = endpoint.map_err(|e| self.unreachable(&e))?.connect().await;
            let mut grpc = Grpc::new(channel.map_err(|e| self.unreachable(&e))?);
            grpc.ready().await.map_err(|e| self.unreachable(&e))?;
            let path =
                format!("/runtime.v1.ImageService/{method}").parse().map_err(|e| self.unreachable(&e))?;
            let request = Request::new(ImageRequest {
                image: image.map(|image| ImageSpec { image: image.to_string() }),
            });
            let response = grpc.unary(request, path, ProstCodec::default()).await;
            response.map(tonic::Response::into_inner).map_err(|status| Error::Failed { method, status })
        };
        tokio::time::timeout(deadline, call).await.map_err(|_| Error::Timeout { method, deadline })?
    }

    fn unreachable(&self, mut error: &dyn std::error::Error) -> Error {
        while let Some(source) = error.source() {
            error = source;
        }
        Error::Connect { socket: self.socket.clone(), cause: error.to_string() }
    }
}

/// `ImageStatusRequest` and `PullImageRequest` both begin so. Left empty, it is also a `ListImagesRequest`.
#[derive(Clone, PartialEq, Message)]
struct ImageRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
}

#[derive(Clone, PartialEq, Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(Clone, PartialEq, Message)]
struct ImageStatusResponse {
    #[prost(message, optional, tag = "1")]
    image: Option<Image>,
}

#[derive(Clone, PartialEq, Message)]
struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    images: Vec<Image>,
}

#[derive(Clone, PartialEq, Message)]
struct Image {
    #[prost(string, repeated, tag = "2")]
    repo_tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    repo_digests: Vec<String>,
    #[prost(uint64, tag = "4")]
    size: u64,
}
