//! The calls of containerd's API that unpacking needs, all in the kubelet's namespace.

mod content;
mod messages;

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use http::uri::PathAndQuery;
use nearpull_admin::{DeclineReason, Declined};
use nearpull_node::Version;
use nearpull_oci::Digest;
use prost::Message;
use tokio::time::timeout;
use tonic::{
    Code, Request, Status,
    client::Grpc,
    metadata::MetadataValue,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

pub use self::messages::Labels;
use self::messages::*;

pub const SNAPSHOTTER: &str = "overlayfs";
/// On a snapshot: the digest of the blob that nearpull made it from, which therefore inflates to its diffID.
const SOURCE_LABEL: &str = "nearpull/blob";
const NAMESPACE: &str = "k8s.io";
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
const JUST_BEGUN: Duration = Duration::from_secs(3);
/// A commit walks the whole layer, and every change waits for a sync of containerd's database.
const CALL_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach containerd at {}: {cause}", socket.display())]
    Connect { socket: PathBuf, cause: String },
    #[error("containerd failed {method}: {}", status.message())]
    Failed { method: &'static str, status: Status },
    #[error("containerd mounts its snapshots in a way that nearpull does not unpack for: {0}")]
    Mounts(String),
}

impl Error {
    pub fn is(&self, code: Code) -> bool {
        matches!(self, Self::Failed { status, .. } if status.code() == code)
    }
}

impl From<Error> for Declined {
    fn from(error: Error) -> Self {
        DeclineReason::Runtime.because(error)
    }
}

/// The directories of a snapshot that is not yet committed, as the node spells them.
#[derive(Debug, PartialEq, Eq)]
pub struct Directories {
    pub upper: PathBuf,
    /// Nearest first.
    pub lower: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct Containerd(Channel);

impl Containerd {
    pub async fn connect(socket: &Path) -> Result<Self, Error> {
        let failed = |mut error: &dyn std::error::Error| {
            while let Some(source) = error.source() {
                error = source;
            }
            Error::Connect { socket: socket.into(), cause: error.to_string() }
        };
        let endpoint =
            Endpoint::from_shared(format!("unix://{}", socket.display())).map_err(|e| failed(&e))?;
        let channel = timeout(CONNECT_DEADLINE, endpoint.connect()).await.map_err(|e| failed(&e))?;
        channel.map(Self).map_err(|e| failed(&e))
    }

    pub async fn has_snapshot(&self, key: &str) -> Result<bool, Error> {
        let stat = self.call::<()>("/containerd.services.snapshots.v1.Snapshots/Stat", None, snapshot(key));
        Ok(found(stat.await)?.is_some())
    }

    pub async fn is_made_from(&self, chain_id: &Digest, blob: &Digest) -> Result<bool, Error> {
        let stat = self.call::<StatResponse>(
            "/containerd.services.snapshots.v1.Snapshots/Stat",
            None,
            snapshot(&chain_id.to_string()),
        );
        let labels = found(stat.await)?.and_then(|it| it.info).unwrap_or_default().labels;
        Ok(labels.get(SOURCE_LABEL) == Some(&blob.to_string()))
    }

    pub async fn prepare(
        &self,
        lease: &str,
        key: &str,
        parent: Option<&Digest>,
    ) -> Result<Directories, Error> {
        let request =
            SnapshotRequest { parent: parent.map(Digest::to_string).unwrap_or_default(), ..snapshot(key) };
        let response: PrepareResponse =
            self.call("/containerd.services.snapshots.v1.Snapshots/Prepare", Some(lease), request).await?;
        directories(&response.mounts).ok_or_else(|| Error::Mounts(format!("{:?}", response.mounts)))
    }

    /// Fails if the lease no longer exists.
    pub async fn commit(
        &self,
        lease: &str,
        key: &str,
        chain_id: &Digest,
        blob: Option<&Digest>,
    ) -> Result<(), Error> {
        let request = CommitRequest {
            snapshotter: SNAPSHOTTER.into(),
            name: chain_id.to_string(),
            key: key.into(),
            // containerd gives its own layers the first of these.
            labels: [("containerd.io/snapshot.ref".into(), chain_id.to_string())]
                .into_iter()
                .chain(blob.map(|blob| (SOURCE_LABEL.into(), blob.to_string())))
                .collect(),
        };
        self.call("/containerd.services.snapshots.v1.Snapshots/Commit", Some(lease), request).await
    }

    pub async fn remove_snapshot(&self, key: &str) -> Result<(), Error> {
        self.call("/containerd.services.snapshots.v1.Snapshots/Remove", None, snapshot(key)).await
    }

    pub async fn create_lease(&self, id: &str, labels: Labels) -> Result<(), Error> {
        self.call("/containerd.services.leases.v1.Leases/Create", None, Lease { id: id.into(), labels }).await
    }

    /// Also has containerd collect garbage. By itself it overlooks a deletion that comes while it is collecting.
    pub async fn delete_lease(&self, id: &str) -> Result<(), Error> {
        let request = DeleteLeaseRequest { id: id.into(), sync: true };
        found::<()>(self.call("/containerd.services.leases.v1.Leases/Delete", None, request).await).map(drop)
    }

    pub async fn leases_labelled(&self, label: &str) -> Result<Vec<String>, Error> {
        let request = Filters { filters: vec![format!("labels.\"{label}\"")] };
        let list: Leases = self.call("/containerd.services.leases.v1.Leases/List", None, request).await?;
        Ok(list.leases.into_iter().filter(|it| it.labels.contains_key(label)).map(|it| it.id).collect())
    }

    /// Keeps the snapshot and its parents from the garbage collector. It need not exist.
    pub async fn add_to_lease(&self, lease: &str, snapshot: &str) -> Result<(), Error> {
        let resource = Resource { id: snapshot.into(), kind: format!("snapshots/{SNAPSHOTTER}") };
        let request = AddResourceRequest { lease: lease.into(), resource: Some(resource) };
        self.call("/containerd.services.leases.v1.Leases/AddResource", None, request).await
    }

    /// The labels of a blob in the content store, if it is there.
    pub async fn content_labels(&self, digest: &Digest) -> Result<Option<Labels>, Error> {
        let request = InfoRequest { digest: digest.to_string() };
        let info = self.call::<InfoResponse>("/containerd.services.content.v1.Content/Info", None, request);
        Ok(found(info.await)?.map(|response| response.info.unwrap_or_default().labels))
    }

    /// Whether containerd has this config and keeps its image's snapshots for it, as it does from the end of a pull.
    pub async fn refers_to_snapshots(&self, config: &Digest) -> Result<bool, Error> {
        let labels = self.content_labels(config).await?.unwrap_or_default();
        Ok(labels.contains_key(&format!("containerd.io/gc.ref.snapshot.{SNAPSHOTTER}")))
    }

    /// How long ago containerd began the download that it calls `reference`, if it lists that.
    pub async fn download_age(&self, reference: &str) -> Result<Option<Duration>, Error> {
        let request = Filters { filters: vec![format!("ref==\"{reference}\"")] };
        let list: Ingests =
            self.call("/containerd.services.content.v1.Content/ListStatuses", None, request).await?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let age =
            |ingest: Ingest| now.abs_diff(Duration::from_secs(ingest.started_at.unwrap_or_default().seconds));
        Ok(list.statuses.into_iter().find(|ingest| ingest.reference == reference).map(age))
    }

    /// Whether containerd lists a download of any of these layers.
    pub async fn lists_download_of(&self, mut layers: impl Iterator<Item = &Digest>) -> Result<bool, Error> {
        let list: Ingests = self
            .call("/containerd.services.content.v1.Content/ListStatuses", None, Filters::default())
            .await?;
        Ok(layers.any(|layer| list.statuses.iter().any(|it| it.reference == format!("layer-{layer}"))))
    }

    /// Whether containerd is at work on that download at this moment.
    pub async fn is_downloading(&self, reference: &str) -> Result<bool, Error> {
        match self.download_age(reference).await? {
            None => return Ok(false),
            Some(age) if age < JUST_BEGUN => return Ok(true),
            Some(_) => {}
        }
        // An interrupted pull can leave its download listed for a day. Only a running one keeps others from opening
        // it. containerd logs the attempt as an error, which is why new downloads are spared it.

        let open = self.call::<()>(
            "/containerd.services.content.v1.Content/Write",
            None,
            WriteRequest { reference: reference.into(), ..Default::default() },
        );
        match open.await {
            Err(Error::Failed { status, .. }) if status.code() == Code::Unavailable => {
                Ok(status.message().contains("locked"))
            }
            other => other.map(|()| false),
        }
    }

    /// The overlayfs snapshotter's directory on the node, if that snapshotter is in working order.
    pub async fn snapshot_dir(&self) -> Result<Option<PathBuf>, Error> {
        self.root_of(format!("type==io.containerd.snapshotter.v1,id=={SNAPSHOTTER}")).await
    }

    pub async fn content_dir(&self) -> Result<Option<PathBuf>, Error> {
        self.root_of("type==io.containerd.content.v1".into()).await
    }

    async fn root_of(&self, plugin: String) -> Result<Option<PathBuf>, Error> {
        let request = Filters { filters: vec![plugin] };
        let list: Plugins =
            self.call("/containerd.services.introspection.v1.Introspection/Plugins", None, request).await?;
        Ok(list.plugins.iter().find_map(|plugin| plugin.exports.get("root")).map(PathBuf::from))
    }

    pub async fn version(&self) -> Result<Option<Version>, Error> {
        let response: VersionResponse =
            self.call("/containerd.services.version.v1.Version/Version", None, ()).await?;
        Ok(format!("containerd {}", response.version).parse().ok())
    }

    /// The CRI plug-in's configuration, as JSON. From containerd 2.0 on it lacks the settings for images.
    pub async fn cri_config(&self) -> Result<String, Error> {
        let request = CriStatusRequest { verbose: true };
        let mut status: CriStatus = self.call("/runtime.v1.RuntimeService/Status", None, request).await?;
        Ok(status.info.remove("config").unwrap_or_default())
    }

    /// The directories of the snapshotters that hold the kubelet's images.
    pub async fn image_dirs(&self) -> Result<Vec<PathBuf>, Error> {
        let info: ImageFsInfo = self.call("/runtime.v1.ImageService/ImageFsInfo", None, ()).await?;
        Ok(info.filesystems.into_iter().filter_map(|it| Some(it.id?.mountpoint.into())).collect())
    }

    async fn ready(&self) -> Result<Grpc<Channel>, Status> {
        let mut grpc = Grpc::new(self.0.clone());
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    async fn call<R: Message + Default + 'static>(
        &self,
        path: &'static str,
        lease: Option<&str>,
        message: impl Message + 'static,
    ) -> Result<R, Error> {
        let call = async {
            let mut request = in_namespace(message);
            if let Some(lease) = lease {
                let lease = lease.parse().map_err(|error| Status::from_error(Box::new(error)))?;
                request.metadata_mut().insert("containerd-lease", lease);
            }
            self.ready().await?.unary(request, PathAndQuery::from_static(path), ProstCodec::default()).await
        };
        let late = |_| Err(Status::deadline_exceeded(format!("no answer in {} s", CALL_DEADLINE.as_secs())));
        let method = path.rsplit('.').next().unwrap_or(path);
        let response = timeout(CALL_DEADLINE, call).await.unwrap_or_else(late);
        response.map(tonic::Response::into_inner).map_err(|status| Error::Failed { method, status })
    }
}

fn in_namespace<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static(NAMESPACE));
    request
}

fn snapshot(key: &str) -> SnapshotRequest {
    SnapshotRequest { snapshotter: SNAPSHOTTER.into(), key: key.into(), parent: String::new() }
}

fn found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is(Code::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

/// Returns nothing for mounts whose layers follow other rules: remapped owners, or attributes for user namespaces.
fn directories(mounts: &[Mount]) -> Option<Directories> {
    let [mount] = mounts else { return None };
    let option = |prefix: &str| mount.options.iter().find_map(|option| option.strip_prefix(prefix));
    if ["userxattr", "uidmap=", "gidmap="].into_iter().any(|name| option(name).is_some()) {
        return None;
    }
    match mount.kind.as_str() {
        "bind" => Some(Directories { upper: mount.source.as_str().into(), lower: Vec::new() }),
        "overlay" => Some(Directories {
            upper: option("upperdir=")?.into(),
            lower: option("lowerdir=")?.split(':').map(PathBuf::from).collect(),
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(kind: &str, options: &[&str]) -> Option<Directories> {
        let options = options.iter().map(|option| option.to_string()).collect();
        directories(&[Mount { kind: kind.into(), source: "/s/1/fs".into(), options }])
    }

    #[test]
    fn only_plain_overlay_and_bind_mounts_are_accepted() {
        assert_eq!(
            of("bind", &["rw", "rbind"]),
            Some(Directories { upper: "/s/1/fs".into(), lower: vec![] })
        );
        let overlay = ["index=off", "workdir=/s/3/work", "upperdir=/s/3/fs", "lowerdir=/s/2/fs:/s/1/fs"];
        let expected =
            Directories { upper: "/s/3/fs".into(), lower: vec!["/s/2/fs".into(), "/s/1/fs".into()] };
        assert_eq!(of("overlay", &overlay), Some(expected));
        for option in ["userxattr", "uidmap=0:1000:65536"] {
            assert_eq!(of("overlay", &[&overlay[..], &[option]].concat()), None);
        }
        assert_eq!(of("erofs", &overlay), None);
    }
}
