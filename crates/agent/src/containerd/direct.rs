//! Speeds up the pulls that containerd had begun before nearpull was in the path, as a new node's first ones.
//!
//! containerd downloads ahead of its unpacking, and skips a layer whose snapshot has appeared meanwhile. So its downloads
//! are extracted side by side as they grow. Nothing is downloaded twice, and nothing is committed that containerd was not
//! about to commit, so this takes no permission and works for private images too.

use std::{
    collections::HashSet,
    convert::Infallible,
    fs::File,
    future::pending,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    thread,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use nearpull_admin::{
    BlobPlace, Client, DeclineReason, Declined, HUGE_LAYER, LayerStream, PrefetchKind, StreamFacts,
};
use nearpull_oci::{Digest, Manifest};
use nearpull_store::Verifier;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::info;

use super::{
    client::Containerd,
    content_dir::ContentDir,
    lease::Lease,
    target::{Chain, count_present_layers},
    unpacker::Unpacker,
};
use crate::{
    layer_queue::Rank,
    runtime::LayerSource,
    unpack::{Ahead, Image, Purpose, Stats, Unpacking},
};

/// A pull that has chosen its hosts as the agent starts may store its manifest only seconds later.
const PAUSES_BEFORE_LOOKING: [u64; 4] = [0, 1, 2, 4];
/// An older manifest is taken for that of a pull that was given up, and no pull is helped for longer.
pub const LONGEST_PULL: Duration = Duration::from_secs(5 * 60);
const LOOK_EVERY: Duration = Duration::from_millis(100);
const STALL: Duration = Duration::from_secs(30);

pub async fn run(unpacker: &Unpacker, proxy: &Client) -> Infallible {
    let (mut seen, mut pulls) = (HashSet::new(), FuturesUnordered::new());
    for pause in PAUSES_BEFORE_LOOKING {
        let work = async {
            while pulls.next().await.is_some() {}
            pending::<()>().await;
        };
        let _ = timeout(Duration::from_secs(pause), work).await;
        for manifest in recent_manifests(unpacker).await.unwrap_or_default() {
            if seen.insert(manifest.digest().clone()) {
                pulls.push(help(unpacker, proxy, manifest));
            }
        }
    }
    pulls.count().await;
    pending().await
}

async fn recent_manifests(unpacker: &Unpacker) -> Option<Vec<Manifest>> {
    unpacker.shared.require_ready().await.ok()?;
    let setup = unpacker.setup(&unpacker.connect().await.ok()?).await.ok()?;
    // Otherwise the pull may be for that snapshotter.
    let content = setup.content.filter(|_| !setup.has_other_snapshotter)?;
    spawn_blocking(move || content.manifests_within(LONGEST_PULL)).await.ok()
}

async fn help(unpacker: &Unpacker, proxy: &Client, manifest: Manifest) {
    let (Some(config), Ok(containerd)) = (&manifest.contents().config, unpacker.connect().await) else {
        return;
    };
    let pull = DirectPull { unpacker, containerd: &containerd, manifest: &manifest, config: &config.digest };
    if !pull.is_under_way().await {
        return;
    }
    let (lease, stats) = (unpacker.leases.reserve_for(&containerd, 2 * LONGEST_PULL), Stats::default());
    let unpack = async {
        let cause = pull.unpack(&lease, &stats).await.err().map(|it| it.message);
        info!(manifest = %manifest.digest(), layers = stats.work().layers, cause, "followed a direct pull");
        // containerd 1.6 does not lease the snapshots that it finds.
        pending::<Infallible>().await
    };
    let ended = async {
        while pull.is_under_way().await && !proxy.hello().await.is_ok_and(|hello| hello.bypass) {
            sleep(LOOK_EVERY).await;
        }
    };
    tokio::select! {
        _ = timeout(LONGEST_PULL, ended) => {}
        never = unpack => match never {},
    }
    lease.delete().await;
}

struct DirectPull<'a> {
    unpacker: &'a Unpacker,
    containerd: &'a Containerd,
    manifest: &'a Manifest,
    config: &'a Digest,
}

impl DirectPull<'_> {
    /// containerd collects the manifest of a pull that has failed.
    async fn is_under_way(&self) -> bool {
        matches!(self.containerd.content_labels(self.manifest.digest()).await, Ok(Some(_)))
            && matches!(self.containerd.refers_to_snapshots(self.config).await, Ok(false))
            && !self.unpacker.held.contains(self.manifest.digest())
    }

    async fn unpack(&self, lease: &Lease, stats: &Stats) -> Result<(), Declined> {
        let Self { unpacker, containerd, .. } = self;
        let setup = unpacker.setup(containerd).await?;
        let content = setup
            .content
            .clone()
            .ok_or_else(|| DeclineReason::Runtime.because("its content is out of reach"))?;
        let (source, config) = (Downloads(content), self.config.clone());
        let config = source.until(move |content| content.document(&config)).await;
        let [manifest, config] = [self.manifest.bytes(), &config[..]].map(String::from_utf8_lossy);
        let mut image = Image::parse(&manifest, &config)?;

        let present = count_present_layers(containerd, &image, 0).await?;
        let missing = Vec::from_iter(image.layers[present..].iter().map(|layer| layer.size));
        match worth_extracting(&missing) {
            0 => return Err(DeclineReason::Image.because("too little is left to gain")),
            count => image.layers.truncate(present + count),
        }
        let rank = watch::Sender::new(Rank { kind: PrefetchKind::Bound, order: 0 });
        let purpose = Purpose::Prefetch(Ahead { rank: rank.subscribe(), min_free: setup.min_free });
        let unpacking = Unpacking::begin(&unpacker.shared, &image, purpose, &source, stats);
        Chain { containerd, setup: &setup, lease, image: &image }.unpack(unpacking, stats).await
    }
}

/// How many of the missing layers of these sizes. containerd has begun on the first, so that one is written twice, and only
/// the others are a gain. That is never risked with a huge layer.
fn worth_extracting(sizes: &[u64]) -> usize {
    let ordinary = sizes.split(|size| *size >= HUGE_LAYER).next().unwrap_or_default();
    match ordinary {
        [first, others @ ..] if 2 * others.iter().sum::<u64>() >= *first => ordinary.len(),
        _ => 0,
    }
}

/// containerd's own downloads.
struct Downloads(ContentDir);

impl Downloads {
    /// The end of the pull bounds this.
    async fn until<T: Send + 'static>(
        &self,
        find: impl Fn(&ContentDir) -> Option<T> + Clone + Send + 'static,
    ) -> T {
        loop {
            let (content, find) = (self.0.clone(), find.clone());
            match spawn_blocking(move || find(&content)).await {
                Ok(Some(found)) => return found,
                _ => sleep(LOOK_EVERY).await,
            }
        }
    }
}

impl LayerSource for Downloads {
    fn huge(&self) -> Option<u64> {
        None
    }

    fn is_for_pull(&self) -> bool {
        false
    }

    fn open<'a>(
        &'a self,
        digest: &'a Digest,
        size: u64,
        _: BlobPlace,
    ) -> BoxFuture<'a, Result<LayerStream, Declined>> {
        async move {
            let (wanted, digest) = (digest.clone(), digest.clone());
            let file = self.until(move |content| content.open_growing(&wanted)).await;
            let (ours, theirs) =
                UnixStream::pair().map_err(|error| DeclineReason::Download.because(error))?;
            thread::Builder::new()
                .spawn(move || relay(file, &digest, size, ours))
                .map_err(|error| DeclineReason::Download.because(error))?;
            Ok(LayerStream { bytes: theirs.into(), facts: StreamFacts::default() })
        }
        .boxed()
    }

    fn arrived<'a>(&'a self, digest: &'a Digest, _: u64, _: BlobPlace) -> BoxFuture<'a, ()> {
        let digest = digest.clone();
        self.until(move |content| content.file_of(&digest).exists().then_some(())).boxed()
    }

    fn store_later(&self, _: &Digest, _: u64) {}
}

/// Sends a file as it grows. Like the proxy, it withholds the end until the digest has matched. Blocks.
fn relay(mut file: File, digest: &Digest, size: u64, mut to: impl Write) -> io::Result<()> {
    let (mut verifier, mut buffer, mut grew) = (Verifier::new(digest), vec![0; 256 << 10], Instant::now());
    while grew.elapsed() < STALL {
        let length = (&mut file).take(size - verifier.position()).read(&mut buffer)?;
        verifier.update(&buffer[..length]);
        if verifier.position() == size {
            verifier.finish().map_err(io::Error::other)?;
            return to.write_all(&buffer[..length]);
        } else if length == 0 {
            thread::sleep(LOOK_EVERY / 4);
        } else {
            to.write_all(&buffer[..length])?;
            grew = Instant::now();
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    #[test]
    fn containerds_own_layer_is_extracted_again_only_for_the_sake_of_enough_others() {
        let cases: [(&[u64], usize); 5] = [
            (&[], 0),
            (&[100], 0),
            (&[100, 10], 0),
            (&[100, 10, 40, HUGE_LAYER, 10], 3),
            (&[HUGE_LAYER, 10], 0),
        ];
        for (sizes, count) in cases {
            assert_eq!(worth_extracting(sizes), count, "{sizes:?}");
        }
    }

    #[test]
    fn a_download_that_is_not_the_blob_never_arrives_whole() {
        let bytes = vec![7; 1 << 20];
        for (digest, is_whole) in [(Digest::sha256(&bytes), true), (Digest::sha256(b"another"), false)] {
            let (mut file, mut sent) = (tempfile::tempfile().unwrap(), Vec::new());
            file.write_all(&bytes).and_then(|()| file.rewind()).unwrap();
            let result = relay(file, &digest, bytes.len() as u64, &mut sent);
            assert_eq!((result.is_ok(), sent == bytes), (is_whole, is_whole));
        }
    }
}
