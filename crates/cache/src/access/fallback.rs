//! Collecting what [`last_known`] needs for a request to which the registry has not said yes.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use nearpull_oci::{Digest, Manifest, Name};
use nearpull_store::{Said, SeenBy, Statement};
use nearpull_upstream::ExpiringMap;

use super::{
    Authorities, Sending, Statements,
    last_known::{self, Case, Cause},
    probe::Prober,
    records::Records,
};
use crate::query::{Origin, Query};

const REMEMBERED: usize = 4096;
const LONGEST_PULL: Duration = Duration::from_secs(3600);

pub struct Fallback {
    statements: Arc<Statements>,
    records: Arc<Records>,
    authorities: Arc<Authorities>,
    prober: Arc<Prober>,
    /// The manifests and blobs of private images that count as deleted, with the identity that showed it.
    deleted: ExpiringMap<(Name, Digest), SeenBy>,
}

/// How a request has come to this.
#[derive(Clone, Copy)]
pub struct Occasion {
    pub cause: Cause,
    pub challenge_first: bool,
    /// A link that a peer or a running download vouches for.
    pub offered: Option<SeenBy>,
    /// Absent if the registry is not to be asked anything more.
    pub sending: Option<Sending>,
}

impl Fallback {
    pub fn new(
        statements: Arc<Statements>,
        records: Arc<Records>,
        authorities: Arc<Authorities>,
        prober: Arc<Prober>,
    ) -> Self {
        Self { statements, records, authorities, prober, deleted: ExpiringMap::new(REMEMBERED) }
    }

    /// The confirmation on which `query` may be answered.
    pub async fn find(&self, query: &Query, occasion: Occasion) -> Option<Statement> {
        let (Query { caller, name, .. }, topic) = (query, query.topic());
        let Occasion { cause, challenge_first, .. } = occasion;
        let is_kept = self.statements.is_kept(name);
        if !is_kept && (cause != Cause::Outage || !self.statements.has_stand_ins()) {
            return None;
        }
        let keeps_private =
            self.statements.keeps_private(name) && matches!(caller.origin, Origin::Node | Origin::Operator);
        let has_identity = caller.credential.is_some() || self.authorities.may_use_node(caller, name);
        let may_be_deleted = keeps_private && has_identity && cause == Cause::Missing;
        let private = (keeps_private && cause == Cause::Outage).then_some(SeenBy::Node);
        let judge = |statements: &[Statement], private| {
            let case = Case { cause, is_kept, challenge_first, private };
            last_known::for_object(statements, &topic, case).cloned()
        };

        let mut statements = self.on_record(query, occasion).await;
        let is_settled = match judge(&statements, private) {
            // A manifest may have been blocked since, which another node would know.
            Some(found) => !found.is_second_hand || !query.is_manifest(),
            // Every pull of a private image begins with a refusal, which is no reason to ask around.
            None => {
                let is_own_private =
                    |it: &Statement| it.is_confirmation() && !it.is_second_hand && it.to != SeenBy::Anyone;
                cause != Cause::Outage && statements.iter().any(is_own_private)
            }
        };
        if !is_settled && caller.origin != Origin::Peer {
            self.statements.gather(name, &topic).await;
            statements = self.on_record(query, occasion).await;
        }

        let mut found = judge(&statements, private);
        let mut missing_to = SeenBy::Anyone;
        if found.is_none() && may_be_deleted && judge(&statements, Some(SeenBy::Node)).is_some() {
            missing_to = self.deleted_for(query, &statements, occasion.sending?).await?;
            found = judge(&statements, Some(missing_to));
            if found.is_some() {
                self.deleted.insert((name.clone(), query.digest().clone()), missing_to, LONGEST_PULL);
            }
        }
        if found.is_some() && cause != Cause::Outage && query.is_manifest() {
            self.statements.note_denial(name, &topic, Said::Missing, missing_to).await;
        }
        found
    }

    /// If `manifest` counts as a deleted private one, so does what it lists.
    pub fn extend_deletion(&self, name: &Name, manifest: &Manifest) {
        let Some(to) = self.deleted.get(&(name.clone(), manifest.digest().clone())) else { return };
        for part in manifest.contents().manifests.iter().chain(manifest.contents().blobs()) {
            self.deleted.insert((name.clone(), part.digest.clone()), to, LONGEST_PULL);
        }
    }

    async fn on_record(&self, query: &Query, occasion: Occasion) -> Vec<Statement> {
        let mut statements = self.statements.on_record(&query.name, &query.topic()).await;
        // A manifest needs a dated statement, against which a later block can be weighed.
        statements.extend(occasion.offered.filter(|_| !query.is_manifest()).map(|to| Statement {
            name: query.name.clone(),
            topic: query.topic(),
            said: Said::Yes,
            to,
            at: UNIX_EPOCH,
            is_second_hand: true,
        }));
        statements
    }

    /// Some registries answer 404 to whoever may not read a repository. So a 404 shows that a private object is deleted
    /// only if it went to an identity that could read it, now or earlier. Returns the kind of that identity.
    async fn deleted_for(&self, query: &Query, statements: &[Statement], sending: Sending) -> Option<SeenBy> {
        let (Query { caller, name, .. }, topic) = (query, query.topic());
        let earlier = last_known::deletions(statements, &topic).map(|denial| denial.to);
        let earlier = earlier.chain(self.deleted.get(&(name.clone(), query.digest().clone())));
        let was_read_by_node =
            |it: &Statement| it.is_confirmation() && !it.is_second_hand && it.to == SeenBy::Node;
        let reader = match &caller.credential {
            Some(credential) => self.records.has_read(Some(credential), name).then_some(SeenBy::Credential),
            None => (self.records.has_read(None, name) || statements.iter().any(was_read_by_node))
                .then_some(SeenBy::Node),
        };
        match earlier.filter(|to| *to != SeenBy::Anyone).chain(reader).min() {
            Some(to) => Some(to),
            None => self.prober.reader_of_repository(query, sending).await,
        }
    }
}
