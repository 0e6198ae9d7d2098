//! The loop that hands the listed images to the plan, once it has unpinned those that have left the lists.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use nearpull_admin::{Client, Error, ImageState, Owner};
use nearpull_oci::ImageRef;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{facts::SharedFacts, heartbeat::LoopHeartbeat};

const PERIOD: Duration = Duration::from_secs(5);
/// Pins are compared again this often, since a warm may pin its image just as its task is dropped.
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

pub async fn run(proxy: &Client, shared: &SharedFacts, heartbeat: LoopHeartbeat) -> Infallible {
    let mut swept: Option<(BTreeSet<ImageRef>, Instant)> = None;
    let mut changes = shared.changes();
    loop {
        heartbeat.beat();
        let (wanted, may_unpin) = {
            let facts = shared.read();
            // A list that cannot be read just now has not been emptied.
            let may_unpin = facts.knows_all_lists() && facts.host.proxy.is_some();
            (facts.wanted().into_iter().cloned().collect::<BTreeSet<_>>(), may_unpin)
        };
        shared.edit(|facts| {
            let before = facts.images.len();
            facts.images.retain(|image, _| wanted.contains(image));
            facts.in_outage.retain(|image| wanted.contains(image));
            facts.images.len() != before
        });

        // Unpin first: the next version of an image may need the room of the last.
        let is_swept =
            swept.as_ref().is_some_and(|(kept, at)| *kept == wanted && at.elapsed() < SWEEP_PERIOD);
        if may_unpin && !is_swept {
            if let Err(error) = unpin_others(proxy, &wanted, &heartbeat).await {
                warn!("cannot unpin the images that left the warm lists: {error}");
            }
            swept = Some((wanted.clone(), Instant::now()));
        }

        shared.edit(|facts| {
            let before = facts.images.len();
            for image in wanted {
                facts.images.entry(image).or_insert(ImageState::Warming);
            }
            facts.images.len() != before
        });
        changes.next_or(PERIOD).await;
    }
}

async fn unpin_others(
    proxy: &Client,
    wanted: &BTreeSet<ImageRef>,
    heartbeat: &LoopHeartbeat,
) -> Result<(), Error> {
    for pin in proxy.pins().await? {
        if pin.owner == Owner::Agent && !wanted.contains(&pin.image) {
            proxy.unpin(&pin.image, Owner::Agent).await?;
            info!(image = %pin.image, "unpinned: no list names it for this node");
            heartbeat.beat();
        }
    }
    Ok(())
}
