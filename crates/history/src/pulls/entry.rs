//! One request's entry in the account.

use std::sync::Arc;

use nearpull_cache::{Error, ManifestAnswer, Outcome};
use nearpull_oci::Name;
use tokio::time::Instant;

use super::{
    step::{Exchange, Failure, RequestKind},
    table::{Client, Place, Table},
};

const LONGEST_CAUSE: usize = 400;

/// It gathers what becomes of the request, with no lock, and hands that to the table when it is dropped. The entry of a
/// request that is no part of a pull has no place there.
#[derive(Default)]
pub struct Entry {
    place: Option<(Arc<Table>, Place)>,
    exchange: Exchange,
}

impl Entry {
    pub(super) fn new(table: &Arc<Table>, client: Client, name: &Name, ask: RequestKind<'_>) -> Self {
        Self {
            place: table.enter(client, name, ask).map(|place| (table.clone(), place)),
            exchange: Exchange::default(),
        }
    }

    pub fn note_answer(&mut self, outcome: Outcome, size: Option<u64>) {
        if self.place.is_some() {
            (self.exchange.answered, self.exchange.size) = (Some((Instant::now(), outcome)), size);
        }
    }

    pub fn note_manifest(&mut self, answer: &ManifestAnswer, with_body: bool) {
        self.note_answer(answer.outcome, Some(answer.size));
        self.note_bytes(if with_body { answer.size } else { 0 });
        (self.exchange.digest, self.exchange.manifest) =
            (Some(answer.digest.clone()), answer.manifest.clone());
    }

    pub fn note_bytes(&mut self, length: u64) {
        self.exchange.bytes += length;
    }

    pub fn note_failure(&mut self, error: &Error) {
        let message = error.to_string().chars().take(LONGEST_CAUSE).collect();
        self.exchange.failure = Some(Failure {
            message,
            is_challenge: matches!(error, Error::Refused(_) | Error::LoginWanted(_)),
        });
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some((table, place)) = &self.place {
            table.leave(*place, std::mem::take(&mut self.exchange));
        }
    }
}
