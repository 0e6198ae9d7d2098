//! The loop that keeps a task running for each listed image, and unpins the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use nearpull_admin::{Client, Error, ImageState, Owner};
use nearpull_node::cri::Runtime;
use nearpull_oci::ImageRef;
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{Policy, facts::SharedFacts, heartbeat::Pulse, image::Warmer};

const PERIOD: Duration = Duration::from_secs(5);
/// Pins are compared again this often, since a warm may pin its image just as its task is dropped.
const SWEEP_PERIOD: Duration = Duration::from_secs(60);
/// Images at a time. The daemon spreads each over many connections.
const PARALLEL: usize = 4;

pub async fn run(daemon: &Client, policy: &Policy, shared: &SharedFacts, pulse: Pulse) -> Infallible {
    let warmer = Arc::new(Warmer {
        daemon: daemon.clone(),
        runtime: policy.runtime_socket.clone().map(Runtime::new),
        refresh: policy.warm_refresh,
        shared: shared.clone(),
        slots: Semaphore::new(PARALLEL),
    });
    let mut tasks = BTreeMap::<ImageRef, AbortOnDropHandle<Infallible>>::new();
    let mut swept: Option<(BTreeSet<ImageRef>, Instant)> = None;
    let mut changes = shared.changes();
    loop {
        pulse.beat();
        let (wanted, may_unpin) = {
            let facts = shared.read();
            // A list that cannot be read just now has not been emptied.
            let may_unpin = facts.knows_all_lists() && facts.host.daemon.is_some();
            (facts.wanted().into_iter().cloned().collect::<BTreeSet<_>>(), may_unpin)
        };
        tasks.retain(|image, task| wanted.contains(image) && !task.is_finished());

        // Unpin first: the next version of an image may need the room of the last.
        let is_swept =
            swept.as_ref().is_some_and(|(kept, at)| *kept == wanted && at.elapsed() < SWEEP_PERIOD);
        if may_unpin && !is_swept {
            if let Err(error) = unpin_others(daemon, &wanted, &pulse).await {
                warn!("cannot unpin the images that left the warm lists: {error}");
            }
            swept = Some((wanted.clone(), Instant::now()));
        }

        shared.edit(|facts| {
            facts.images.retain(|image, _| wanted.contains(image));
            facts.in_outage.retain(|image| wanted.contains(image));
            for image in &wanted {
                facts.images.entry(image.clone()).or_insert(ImageState::Warming);
            }
            false
        });
        for image in wanted {
            let spawn =
                |image: &ImageRef| AbortOnDropHandle::new(tokio::spawn(warmer.clone().keep(image.clone())));
            tasks.entry(image).or_insert_with_key(spawn);
        }
        changes.next_or(PERIOD).await;
    }
}

async fn unpin_others(daemon: &Client, wanted: &BTreeSet<ImageRef>, pulse: &Pulse) -> Result<(), Error> {
    for pin in daemon.pins().await? {
        if pin.owner == Owner::Agent && !wanted.contains(&pin.image) {
            daemon.unpin(&pin.image, Owner::Agent).await?;
            info!(image = %pin.image, "unpinned: no list names it for this node");
            pulse.beat();
        }
    }
    Ok(())
}
