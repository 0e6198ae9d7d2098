//! What the agent has unpacked, for `status` and the metrics.

use nearpull_admin::{UnpackReadiness, UnpackRecord, UnpackWork, Unpacking};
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
        if history.recent.len() == RECENT {
            history.recent.remove(0);
        }
        history.recent.push(record);
    }

    /// For what was unpacked outside any pull.
    pub fn add_work(&self, work: &UnpackWork) {
        self.0.lock().iter_mut().for_each(|history| history.work.add(work));
    }

    /// `active` says whether an agent is watching pulls, and `running` which it holds.
    pub fn status(&self, active: bool, running: Vec<Name>) -> Option<Unpacking> {
        let history = self.0.lock().clone()?;
        Some(Unpacking { active, running, ..history })
    }
}
