//! containerd's images, and the blobs in its content store.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

use futures_util::{StreamExt, stream};
use http::uri::PathAndQuery;
use nearpull_oci::{Digest, MAX_MANIFEST_SIZE};
use tokio::time::timeout;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use super::{CALL_DEADLINE, Containerd, Error, found, in_namespace, messages::*};

const WRITE: &str = "/containerd.services.content.v1.Content/Write";
const ACTION_WRITE: i32 = 1;
const ACTION_COMMIT: i32 = 2;
const PIECE: u64 = 1 << 20;

impl Containerd {
    /// Each image's name, and the index or manifest that it stands for.
    pub async fn images(&self) -> Result<Vec<(String, Digest)>, Error> {
        let list: Images =
            self.call("/containerd.services.images.v1.Images/List", None, Filters::default()).await?;
        Ok(list
            .images
            .into_iter()
            .filter_map(|image| Some((image.name, image.target?.digest.parse().ok()?)))
            .collect())
    }

    /// A manifest or a config, if it is there and no larger than those can be.
    pub async fn read(&self, digest: &Digest) -> Result<Option<Vec<u8>>, Error> {
        let read = async {
            let request = in_namespace(InfoRequest { digest: digest.to_string() });
            let path = PathAndQuery::from_static("/containerd.services.content.v1.Content/Read");
            let mut pieces = self
                .ready()
                .await?
                .server_streaming(request, path, ProstCodec::default())
                .await?
                .into_inner();
            let mut bytes = Vec::new();
            while let Some(ReadResponse { data }) = pieces.message().await? {
                bytes.extend(data);
                if bytes.len() > MAX_MANIFEST_SIZE {
                    return Err(Status::not_found("it is too large"));
                }
            }
            Ok(bytes)
        };
        found(
            timeout(CALL_DEADLINE, read)
                .await
                .unwrap_or_else(late)
                .map_err(|status| Error::Failed { method: "Content/Read", status }),
        )
    }

    /// Records a blob whose file lies in the content directory already. containerd neither copies nor hashes it.
    pub async fn adopt(&self, digest: &Digest, size: u64, labels: Labels) -> Result<(), Error> {
        self.settle(digest, self.call(WRITE, None, commit(digest, size, labels)).await).await
    }

    /// Sends containerd a blob, which it hashes itself.
    pub async fn write(
        &self,
        digest: &Digest,
        size: u64,
        labels: Labels,
        file: Arc<File>,
    ) -> Result<(), Error> {
        let last = commit(digest, size, labels);
        let head = WriteRequest { action: ACTION_WRITE, labels: Labels::new(), ..last.clone() };
        let read = move |offset: u64| {
            let (file, head) = (file.clone(), head.clone());
            tokio::task::spawn_blocking(move || {
                let mut data = vec![0; PIECE.min(size - offset) as usize];
                // After a failure the offsets no longer fit, and containerd refuses the blob.
                file.read_exact_at(&mut data, offset).ok().map(|()| WriteRequest { offset, data, ..head })
            })
        };
        let pieces = stream::iter((0..size).step_by(PIECE as usize))
            .then(read)
            .filter_map(|piece| async { piece.ok()? });
        let requests = in_namespace(pieces.chain(stream::iter([last])).boxed());
        let send = async {
            let call = async {
                self.ready()
                    .await?
                    .streaming(requests, PathAndQuery::from_static(WRITE), ProstCodec::<_, ()>::default())
                    .await
            };
            let mut replies = timeout(CALL_DEADLINE, call).await.unwrap_or_else(late)?.into_inner();
            while timeout(CALL_DEADLINE, replies.message()).await.unwrap_or_else(late)?.is_some() {}
            Ok(())
        };
        self.settle(digest, send.await.map_err(|status| Error::Failed { method: "Content/Write", status }))
            .await
    }

    /// A failed write would otherwise stay listed for a day.
    async fn settle(&self, digest: &Digest, written: Result<(), Error>) -> Result<(), Error> {
        match written {
            Err(error) if !error.is(Code::AlreadyExists) => {
                let abort = AbortRequest { reference: reference_of(digest) };
                let _ = self.call::<()>("/containerd.services.content.v1.Content/Abort", None, abort).await;
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

fn reference_of(digest: &Digest) -> String {
    format!("nearpull-{}", digest.hex())
}

fn commit(digest: &Digest, size: u64, labels: Labels) -> WriteRequest {
    WriteRequest {
        action: ACTION_COMMIT,
        reference: reference_of(digest),
        total: size,
        expected: digest.to_string(),
        offset: size,
        data: Vec::new(),
        labels,
    }
}

fn late<T, E>(_: E) -> Result<T, Status> {
    Err(Status::deadline_exceeded(format!("no answer in {} s", CALL_DEADLINE.as_secs())))
}
