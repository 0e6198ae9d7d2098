//! Adds to the proxy's account of pulls what it cannot see: which pods wait for an image, and when the runtime has
//! finished with it.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use nearpull_admin::{Client, PullNote, PullNotes, RuntimePull};
use nearpull_node::cri::Runtime;
use nearpull_oci::{ImageRef, Reference};
use tokio::time::sleep;

use crate::pods::BoundPods;

/// The runtime is asked often at first, so that the end of a short pull is timed well.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The proxy is restarting, or is of a version that keeps no account.
const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A pod that comes when a pull has been silent for this many seconds did not wait for it.
const TOO_LATE: f64 = 1.0;

pub async fn run(proxy: &Client, runtime: Option<&Runtime>, pods: &BoundPods) -> Infallible {
    if runtime.is_none() {
        // An agent that sees neither the runtime nor pods has nothing to add.
        let _ = pods.subscribe().wait_for(|pods| !pods.is_empty()).await;
    }
    let mut notes = Vec::new();
    loop {
        let told = PullNotes {
            sees_runtime: runtime.is_some(),
            runtime_started: runtime.and_then(Runtime::started).map(unix_time),
            notes: std::mem::take(&mut notes),
        };
        let Ok(pulls) = proxy.runtime_pulls(&told).await else {
            sleep(AFTER_FAILURE).await;
            continue;
        };
        for pull in &pulls {
            let is_current = pull.silent_seconds.is_none_or(|seconds| seconds < TOO_LATE);
            let waiting = pods.with_image(|it| is_current && it.is_pending && it.image == pull.image);
            let bound = pods.bound(&waiting).into_iter().map(|(pod, time)| (pod, unix_time(time))).collect();
            let has_arrived = match runtime {
                Some(runtime) => has_arrived(runtime, pull).await,
                None => false,
            };
            notes.push(PullNote {
                number: pull.number,
                name: pull.image.name.clone(),
                pods: waiting,
                bound,
                has_arrived,
            });
        }
        if !notes.iter().any(|note| note.has_arrived) {
            sleep(if runtime.is_some() { pause(&pulls) } else { LONGEST_PAUSE }).await;
        }
    }
}

fn unix_time(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// By its digest, since the tag may still mean an older image there.
async fn has_arrived(runtime: &Runtime, pull: &RuntimePull) -> bool {
    let Some(digest) = pull.digest.clone().filter(|_| pull.silent_seconds.is_some()) else { return false };
    let image = ImageRef { name: pull.image.name.clone(), reference: Reference::Digest(digest) };
    matches!(runtime.image_digests(&image).await, Ok(Some(_)))
}

/// A twentieth of the time for which the runtime has been unpacking.
fn pause(pulls: &[RuntimePull]) -> Duration {
    let silences = pulls.iter().map(|pull| pull.silent_seconds.unwrap_or_default());
    let pause = Duration::try_from_secs_f64(silences.reduce(f64::min).unwrap_or_default() / 20.0);
    pause.unwrap_or(LONGEST_PAUSE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}
