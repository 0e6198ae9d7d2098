//! What the agent has unpacked, for `status` and the metrics.

use nearpull_admin::{IncompleteImage, PrefetchRecord, UnpackReadiness, UnpackRecord, Unpacking};
use nearpull_oci::Name;
use parking_lot::Mutex;

const RECENT: usize = 10;

/// Empty until an agent that unpacks has reported.
#[derive(Default)]
pub struct UnpackHistory(Mutex<Option<Unpacking>>);

impl UnpackHistory {
    pub fn set_readiness(&self, readiness: UnpackReadiness) {
        self.0.lock().get_or_insert_default().readiness = Some(readiness);
    }

    pub fn add(&self, record: UnpackRecord) {
        let mut history = self.0.lock();
        let history = history.get_or_insert_default();
        match &record.declined {
            Some(declined) => *history.declined.entry(declined.reason).or_default() += 1,
            None => history.images += 1,
        }
        history.work.add(&record.work);
        // The pull of a prefetched image has nothing to show, and its prefetch has.
        let is_shown =
            |earlier: &UnpackRecord| earlier.manifest == record.manifest && earlier.declined.is_none();
        if record.work.layers > 0 || record.declined.is_some() || !history.recent.iter().any(is_shown) {
            show(history, record);
        }
    }

    pub fn add_prefetch(&self, PrefetchRecord { image, manifest, seconds, unpacking, .. }: &PrefetchRecord) {
        let Some(history) = &mut *self.0.lock() else { return };
        history.work.add(unpacking);
        if let Some(manifest) = manifest.clone().filter(|_| unpacking.layers > 0) {
            show(
                history,
                UnpackRecord {
                    image: image.name.clone(),
                    manifest,
                    seconds: *seconds,
                    work: unpacking.clone(),
                    declined: None,
                },
            );
        }
    }

    pub fn set_incomplete(&self, images: Vec<IncompleteImage>) {
        self.0.lock().get_or_insert_default().incomplete = images;
    }

    /// `active` says whether an agent is watching pulls, and `running` which it holds.
    pub fn status(&self, active: bool, running: Vec<Name>) -> Option<Unpacking> {
        let history = self.0.lock().clone()?;
        Some(Unpacking { active, running, ..history })
    }
}

fn show(history: &mut Unpacking, record: UnpackRecord) {
    if history.recent.len() == RECENT {
        history.recent.remove(0);
    }
    history.recent.push(record);
}
