//! Images that the agent has newly found in the runtime. Those that no pull explains have bypassed nearpull.

use nearpull_admin::{NewImage, PullQuery, PullRecord, PullResult, Puller};
use nearpull_oci::{Digest, ImageRef, Reference, Registry};

use super::{PullHistory, table::MOST_PODS, unix_time};

/// A pull that ended longer ago than this, in seconds, does not explain an image that arrives now.
const LONGEST_UNPACKING: f64 = 30.0 * 60.0;
const MOST_AT_ONCE: usize = 256;

impl PullHistory {
    /// The operator has asked that the `direct` registries go around nearpull.
    pub async fn note_arrivals(&self, arrivals: Vec<NewImage>, direct: &[Registry], is_off: bool) {
        let now = unix_time();
        // Unlike `read`, this includes pulls that have only checked a tag.
        let mut pulls = self.saved.read(PullQuery::default(), self.table.records()).await;
        pulls.retain(|pull| pull.client == Puller::Node && pull.ended() + LONGEST_UNPACKING > now);
        for arrival in arrivals.into_iter().take(MOST_AT_ONCE) {
            let Some(ImageRef { name, .. }) = arrival.names.iter().min_by_key(|it| digest_of(it).is_some())
            else {
                continue;
            };
            let own: Vec<_> = pulls.iter().filter(|pull| is_pull_of(pull, &arrival)).collect();
            if direct.contains(&name.registry) || own.iter().any(|pull| pull.result != PullResult::Failed) {
                continue;
            }
            let stepped_aside =
                self.cache.upstreams().stepped_aside().into_iter().find(|it| it.0 == name.registry);
            let cause = match (own.last().and_then(|pull| pull.cause.as_ref()), stepped_aside) {
                (Some(failure), _) => format!("the runtime fell back to the registry after this: {failure}"),
                _ if is_off => "the off switch is on".into(),
                (None, Some((_, step_aside))) => step_aside.to_string(),
                (None, None) => {
                    "nearpull saw no pull of it; `nearpull doctor` checks the runtime's mirrors".into()
                }
            };
            let tag = arrival.names.iter().filter(|it| it.name == *name).find_map(|it| match &it.reference {
                Reference::Tag(tag) => Some(tag.clone()),
                Reference::Digest(_) => None,
            });
            self.add(PullRecord {
                tag,
                digest: arrival.names.iter().find_map(digest_of).cloned(),
                pods: arrival.pods.iter().take(MOST_PODS).cloned().collect(),
                cause: Some(cause),
                ..PullRecord::new(self.table.new_id(), name.clone(), now, PullResult::Bypassed)
            });
        }
    }
}

fn digest_of(image: &ImageRef) -> Option<&Digest> {
    if let Reference::Digest(digest) = &image.reference { Some(digest) } else { None }
}

/// The digest decides. The tag does only where one side has none, as for a pull that failed at its tag.
fn is_pull_of(pull: &PullRecord, arrival: &NewImage) -> bool {
    let digests: Vec<_> = arrival.names.iter().filter_map(digest_of).collect();
    match &pull.digest {
        Some(digest) if !digests.is_empty() => digests.contains(&digest),
        _ => arrival.names.iter().any(|image| {
            image.name == pull.image
                && matches!(&image.reference, Reference::Tag(tag) if pull.tag.as_ref() == Some(tag))
        }),
    }
}
