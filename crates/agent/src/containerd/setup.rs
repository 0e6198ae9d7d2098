//! Whether this node's containerd is one that nearpull can unpack for.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nearpull_admin::{DeclineReason, Declined};
use nearpull_node::Version;
use nearpull_oci::Digest;
use serde::Deserialize;
use tonic::Code;

use super::{
    client::{Containerd, Error, SNAPSHOTTER},
    content_dir::{self, ContentDir},
};
use crate::{
    settings::UnpackSettings,
    unpack::{self, Blobs, TURN_OFF, Unsupported, is_in_user_namespace, unsupported},
};

/// These unpack whole layers. Any other may fetch lazily, and its pulls would then wait for nothing.
const LOCAL_SNAPSHOTTERS: [&str; 7] =
    ["blockfile", "btrfs", "devmapper", "erofs", "fuse-overlayfs", "native", "zfs"];

impl From<Error> for Unsupported {
    fn from(error: Error) -> Self {
        if error.is(Code::Unimplemented) {
            unsupported(format_args!("the runtime is not containerd with CRI turned on ({error})"), TURN_OFF)
        } else {
            unsupported(error, "if containerd is running, give its socket as unpack.socket")
        }
    }
}

/// What unpacking needs to know of containerd. A restart can change it, so it is read anew for each image.
pub struct Setup {
    pub version: Option<Version>,
    pub ruled_out: Option<Unsupported>,
    /// A runtime handler has another snapshotter, for which containerd unpacks from its blobs.
    pub has_other_snapshotter: bool,
    pub content: Option<ContentDir>,
    /// As far as its settings show.
    pub blobs: Blobs,
    pub syncs: bool,
    /// The free space to leave, in bytes.
    pub min_free: u64,
    pub disk_size: u64,
    /// The snapshotter's directory as the node spells it, and where this process finds it.
    on_node: PathBuf,
    here: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CriConfig {
    containerd: Handlers,
    #[serde(default)]
    image_pull_with_sync_fs: bool,
}

#[derive(Deserialize)]
struct Handlers {
    /// Absent from containerd 2.0 on.
    snapshotter: Option<String>,
    #[serde(default, rename = "discardUnpackedLayers")]
    discards_layers: bool,
    runtimes: Option<BTreeMap<String, Handler>>,
}

#[derive(Deserialize)]
struct Handler {
    #[serde(default)]
    snapshotter: String,
}

impl Setup {
    pub async fn read(
        containerd: &Containerd,
        settings: &UnpackSettings,
        runtime: &nearpull_node::Settings,
        cache_dir: &Path,
    ) -> Result<Self, Unsupported> {
        let cache_dir = cache_dir.to_owned();
        let (on_node, content, config, image_dirs, containerd_version) = tokio::try_join!(
            containerd.snapshot_dir(),
            containerd.content_dir(),
            containerd.cri_config(),
            containerd.image_dirs(),
            containerd.version()
        )?;
        let on_node =
            on_node.ok_or_else(|| unsupported("containerd has no overlayfs snapshotter", TURN_OFF))?;
        let config: CriConfig = serde_json::from_str(&config).map_err(|error| {
            unsupported(format_args!("containerd's settings are not understood: {error}"), TURN_OFF)
        })?;
        let (settings, runtime) =
            (settings.clone(), nearpull_node::Settings { containerd_version, ..runtime.clone() });
        let judge =
            move || Self::judge(&settings, &runtime, (on_node, content, &cache_dir), &config, &image_dirs);
        tokio::task::spawn_blocking(judge).await.map_err(|error| unsupported(error, "restart the agent"))?
    }

    fn judge(
        settings: &UnpackSettings,
        runtime: &nearpull_node::Settings,
        (on_node, content, cache_dir): (PathBuf, Option<PathBuf>, &Path),
        config: &CriConfig,
        image_dirs: &[PathBuf],
    ) -> Result<Self, Unsupported> {
        let files = nearpull_node::unpack_settings(runtime);
        let in_files = files.iter().flat_map(|files| &files.snapshotters).cloned();
        let others = Vec::from_iter(
            snapshotters(config, image_dirs, &on_node).chain(in_files).filter(|it| it != SNAPSHOTTER),
        );
        // CRI lists the default snapshotter's directory first.
        let is_default = image_dirs.first().is_none_or(|dir| *dir == on_node);
        let ruled_out =
            others.iter().find(|it| !is_default || !LOCAL_SNAPSHOTTERS.contains(&it.as_str())).map(|other| {
                unsupported(format_args!("containerd also or only uses the snapshotter {other}"), TURN_OFF)
            });
        if is_in_user_namespace() || fs::metadata(&settings.socket).is_ok_and(|socket| socket.uid() != 0) {
            return Err(unsupported("containerd or the agent does not run as the node's root", TURN_OFF));
        }
        let locate = |path: &Path| runtime.host_root.join(path.strip_prefix("/").unwrap_or(path));
        let (here, content) = (locate(&on_node), content.and_then(|path| ContentDir::at(locate(&path))));
        let disk = rustix::fs::statvfs(here.join("snapshots")).map_err(|error| {
            let problem = format!("cannot reach containerd's snapshots at {}: {error}", here.display());
            unsupported(problem, format_args!("with the chart, set unpack.snapshotDir={}", on_node.display()))
        })?;
        let device = |path: &Path| fs::metadata(path).ok().map(|it| it.dev());
        let blobs = match content.as_ref().and_then(|content| device(content.path())) {
            _ if config.containerd.discards_layers || files.as_ref().is_some_and(|it| it.discards_layers) => {
                Blobs::Discards
            }
            Some(content) if Some(content) == device(cache_dir) => Blobs::Shares,
            _ => Blobs::Copies,
        };
        let containerd_syncs = match (&config.containerd.snapshotter, files) {
            (Some(_), files) => config.image_pull_with_sync_fs || files.is_some_and(|files| files.syncs),
            (None, Some(files)) => files.syncs,
            // containerd 2 does not tell, and its files are out of reach. Syncing is the safe choice.
            (None, None) => true,
        };
        let disk_size = disk.f_blocks.saturating_mul(disk.f_frsize);
        let min_free = settings.min_free.of(disk_size);
        Ok(Self {
            version: runtime.containerd_version,
            ruled_out,
            has_other_snapshotter: !others.is_empty(),
            content,
            blobs,
            syncs: settings.sync.unwrap_or(containerd_syncs),
            min_free,
            disk_size,
            on_node,
            here,
        })
    }

    pub async fn free_space(&self) -> Option<u64> {
        unpack::free_space(&self.here).await
    }

    pub fn snapshots(&self) -> PathBuf {
        self.here.join("snapshots")
    }

    /// A file with no name, from which a blob can be handed over.
    pub async fn temporary_file(&self) -> io::Result<File> {
        let directory = self.content.as_ref().map_or(&*self.here, ContentDir::path).to_owned();
        tokio::task::spawn_blocking(move || content_dir::temporary_file(&directory)).await?
    }

    /// containerd's own file of a blob, if it has one.
    pub async fn stored_blob(&self, digest: &Digest, size: u64) -> Option<File> {
        let file = tokio::fs::File::open(self.content.as_ref()?.file_of(digest)).await.ok()?;
        if file.metadata().await.ok()?.len() == size { Some(file.into_std().await) } else { None }
    }

    /// Where this process finds a directory that containerd has named.
    pub fn locate(&self, directory: &Path) -> Result<PathBuf, Declined> {
        let outside = |_| {
            let (directory, root) = (directory.display(), self.on_node.display());
            DeclineReason::Runtime.because(format_args!("containerd's snapshot {directory} is not in {root}"))
        };
        Ok(self.here.join(directory.strip_prefix(&self.on_node).map_err(outside)?))
    }
}

/// The snapshotters that containerd says it uses for the kubelet.
fn snapshotters(config: &CriConfig, image_dirs: &[PathBuf], ours: &Path) -> impl Iterator<Item = String> {
    let handlers = config.containerd.runtimes.iter().flatten().map(|(_, handler)| &handler.snapshotter);
    let named = config.containerd.snapshotter.iter().chain(handlers).filter(|name| !name.is_empty()).cloned();
    let by_directory = image_dirs.iter().filter(move |dir| *dir != ours).map(|dir| {
        let path = dir.display().to_string();
        path.rsplit_once("io.containerd.snapshotter.v1.").map_or(&*path, |(_, name)| name).to_owned()
    });
    named.chain(by_directory)
}
