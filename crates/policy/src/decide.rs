//! The rules. `docs/security.md` and `docs/outages.md` state the same ones in prose.

use std::time::{Duration, SystemTime};

use crate::{Caller, Health, Login, Record, RecordKey, Role, Settings, Silence, Status, Visibility};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision<'a> {
    /// With the record that shows the object to be in the repository, where the rule needs one.
    Allow(Option<&'a Record>),
    /// Serve it on an earlier answer. If the registry has deleted it, `deleted_for` says for which identity.
    Stale { record: &'a Record, deleted_for: Option<Visibility> },
    /// Ask the registry, or go on waiting for it.
    Ask,
    /// Pass on the registry's refusal or failure.
    Deny,
}

/// Decides whether `caller` may have what `key` names. `records` are all that are held on `key` and on its repository.
///
/// A decision on a tag only says what it resolves to. That manifest needs a decision of its own.
pub fn decide<'a>(
    (caller, key): (&Caller, &RecordKey),
    records: &'a [Record],
    health: Health,
    settings: &Settings,
    now: SystemTime,
) -> Decision<'a> {
    let case = Case { caller, key, records, settings };
    let decision = match (caller.role, health) {
        (Role::Peer, _) if settings.shares_private_with_peers => Some(Decision::Allow(case.link())),
        // A tag is checked with the registry every time.
        (_, Health::Up) if key.is_tag() => None,
        (_, Health::Up) => case.while_fresh(now),
        (_, _) if key.is_tag() => case.stale_tag(health),
        (_, Health::Silent(_) | Health::Down) => case.in_outage(health),
        (_, Health::Missing | Health::Unauthorized) => case.after_deletion(health),
    };
    decision.unwrap_or(if matches!(health, Health::Up | Health::Silent(_)) {
        Decision::Ask
    } else {
        Decision::Deny
    })
}

/// Whether to ask the peers and the bucket for their records before deciding.
pub fn needs_relayed(
    (caller, key): (&Caller, &RecordKey),
    records: &[Record],
    health: Health,
    settings: &Settings,
) -> bool {
    let case = Case { caller, key, records, settings };
    let is_unsettled = |decision: Option<Decision>| match decision {
        // A manifest may have been blocked since, which another node would know.
        Some(Decision::Stale { record, .. }) => record.is_relayed && !key.is_blob(),
        Some(Decision::Allow(_)) => false,
        _ => true,
    };
    match health {
        _ if caller.role == Role::Peer => false,
        Health::Up | Health::Silent(Silence::Recent) => false,
        Health::Silent(_) | Health::Down if key.is_tag() => health.silence() >= Some(case.silence_for_tag()),
        Health::Silent(_) | Health::Down => is_unsettled(case.in_outage(Health::Down)),
        Health::Missing | Health::Unauthorized => {
            // Every pull of a private image begins with a refusal, which is no reason to ask around.
            let is_private = case.own_confirmations().any(|it| it.visibility != Visibility::Anyone);
            settings.is_kept && !is_private && (key.is_tag() || is_unsettled(case.after_deletion(health)))
        }
    }
}

struct Case<'a, 'b> {
    caller: &'b Caller,
    key: &'b RecordKey,
    records: &'a [Record],
    settings: &'b Settings,
}

impl<'a> Case<'a, '_> {
    /// What may be served without asking the registry.
    fn while_fresh(&self, now: SystemTime) -> Option<Decision<'a>> {
        // A time in the future counts as long ago.
        let is_within = |ttl: Duration, at: Option<SystemTime>| {
            at.and_then(|at| now.duration_since(at).ok()).is_some_and(|age| age < ttl)
        };
        let is_fresh = |record: &Record| is_within(self.settings.public_ttl, record.at);
        let is_accepted = |login: Option<Login>| {
            login.is_some_and(|it| is_within(self.settings.credential_ttl, it.accepted))
        };
        let is_public = self.own_repository().is_some_and(|it| it.status == Status::Present && is_fresh(it));
        let (by_credential, by_node) = (is_accepted(self.caller.credential), is_accepted(self.caller.node));
        if *self.key == RecordKey::Repository {
            return (is_public || by_credential || by_node).then_some(Decision::Allow(None));
        }

        // A digest alone is not permission: the registry must have had the object in this repository.
        let link = self.link()?;
        // A registry may block one manifest by policy, so each is checked again after `public_ttl`.
        let is_current = self.key.is_blob() || is_fresh(link);
        // What the registry gave to an identity says nothing about callers who lack it.
        let has_access = match link.visibility {
            Visibility::Anyone => {
                is_public || (is_fresh(link) && self.was_public(link)) || by_credential || by_node
            }
            Visibility::Credential => by_credential || by_node,
            Visibility::Node => by_node,
        };
        (is_current && has_access).then_some(Decision::Allow(Some(link)))
    }

    /// While the registry says nothing, what was public stays readable, and so do kept images.
    fn in_outage(&self, health: Health) -> Option<Decision<'a>> {
        let is_open = |record: &Record| match record.visibility {
            Visibility::Anyone => true,
            // With `challenge_first`, public images are fetched with callers' credentials too.
            Visibility::Credential => self.settings.challenge_first,
            Visibility::Node => false,
        };
        if let Some(link) = self.link().filter(|link| is_open(link) && self.was_public(link)) {
            return Some(Decision::Allow(Some(link)));
        }

        // It is public only by relayed records, or it is kept.
        let is_public = self.standing(&RecordKey::Repository, false).any(|it| it.status == Status::Present);
        let record = self.best(|record| {
            (is_public && is_open(record))
                || (self.settings.is_kept && record.visibility == Visibility::Anyone)
                || self.may_read_kept_private()
        })?;
        // A late refusal matters more for private content.
        let is_private = record.visibility != Visibility::Anyone && self.settings.keeps_private;
        let needed = if is_private { Silence::Long } else { Silence::Brief };
        (health.silence() >= Some(needed)).then_some(Decision::Stale { record, deleted_for: None })
    }

    /// Only kept images outlive their deletion.
    fn after_deletion(&self, health: Health) -> Option<Decision<'a>> {
        let stale = |record, identity| Decision::Stale { record, deleted_for: Some(identity) };
        if let Some(public) = self.best(|it| self.settings.is_kept && it.visibility == Visibility::Anyone) {
            return Some(stale(public, Visibility::Anyone));
        }
        // Some registries answer 404 to whoever may not read a repository. So a 404 shows that a private object is
        // deleted only if it went to an identity that could read it.
        let record = self.best(|_| health == Health::Missing && self.may_read_kept_private())?;
        Some(stale(
            record,
            if self.caller.credential.is_some() { Visibility::Credential } else { Visibility::Node },
        ))
    }

    /// A tag keeps its newest resolution through an outage, and a kept one also after its deletion.
    fn stale_tag(&self, health: Health) -> Option<Decision<'a>> {
        let record =
            self.standing(self.key, self.settings.is_kept).max_by_key(|it| (it.at, !it.is_relayed))?;
        let is_public = record.visibility == Visibility::Anyone;
        let may_be_served = match health {
            Health::Missing => self.settings.is_kept && (is_public || self.has_identity()),
            Health::Unauthorized => self.settings.is_kept && is_public,
            _ => health.silence() >= Some(self.silence_for_tag()),
        };
        let deleted_for = health.silence().is_none().then_some(record.visibility);
        may_be_served.then_some(Decision::Stale { record, deleted_for })
    }

    /// A late answer matters more for a private tag, and for one that only other nodes have resolved.
    fn silence_for_tag(&self) -> Silence {
        let is_private = self.settings.keeps_private && self.own_repository().is_none();
        if is_private || self.own_confirmations().next().is_none() { Silence::Long } else { Silence::Brief }
    }

    fn may_read_kept_private(&self) -> bool {
        self.settings.keeps_private
            && self.caller.role == Role::Local
            && self.has_identity()
            && self.caller.is_verified
    }

    fn has_identity(&self) -> bool {
        self.caller.credential.is_some() || self.caller.node.is_some()
    }

    /// This node's own record that the repository is open to anonymous requests.
    fn own_repository(&self) -> Option<&'a Record> {
        self.standing(&RecordKey::Repository, false).find(|it| !it.is_relayed)
    }

    /// Whether the object of `link` was in a public repository when the registry last answered this node.
    ///
    /// A manifest shows that of the whole repository. A blob shows it only of itself, since anyone who has seen a
    /// gateway's page can ask for it by its digest, and then the page is the object asked for.
    fn was_public(&self, link: &Record) -> bool {
        self.own_repository().is_some_and(|repository| {
            repository.status == Status::Present
                || (link.visibility == Visibility::Anyone && link.at >= repository.at)
        })
    }

    /// The widest record that the object is in the repository: the node's own, or one that came with the object,
    /// unless the registry has ever denied the object to this node.
    fn link(&self) -> Option<&'a Record> {
        let was_denied = on(self.records, self.key).any(|it| !it.is_confirmation() && !it.is_relayed);
        let links = self.standing(self.key, self.settings.is_kept);
        let links = links.filter(|it| !it.is_relayed || (it.at.is_none() && !was_denied));
        links.max_by_key(|it| (it.visibility, !it.is_relayed))
    }

    /// The confirmation to serve stale on. A manifest needs a dated one, against which a later block can be weighed.
    fn best(&self, opens: impl Fn(&Record) -> bool) -> Option<&'a Record> {
        let standing = self.standing(self.key, self.settings.is_kept);
        let usable = standing.filter(|it| (it.at.is_some() || self.key.is_blob()) && opens(it));
        usable.max_by_key(|it| (!it.is_relayed, it.visibility))
    }

    fn own_confirmations(&self) -> impl Iterator<Item = &'a Record> {
        on(self.records, self.key).filter(|it| it.is_confirmation() && !it.is_relayed)
    }

    /// The confirmations on `key` that no denial cancels.
    ///
    /// - A denial cancels the confirmations before it.
    /// - The node's own denial cancels every relayed one, whatever its date, until the registry confirms again.
    /// - For what `is_kept`, only a policy block cancels. A deletion does not.
    fn standing(&self, key: &RecordKey, is_kept: bool) -> impl Iterator<Item = &'a Record> {
        let records = self.records;
        let cancels = move |denial: &Record, confirmation: &Record| {
            let outranks = || confirmation.is_relayed && !denial.is_relayed && !is_overtaken(denial, records);
            (denial.status == Status::Refused || (denial.status == Status::Missing && !is_kept))
                && concerns(denial, confirmation)
                && (denial.at >= confirmation.at || outranks())
        };
        on(records, key)
            .filter(move |it| it.is_confirmation() && !on(records, key).any(|denial| cancels(denial, it)))
    }
}

/// The registry's answers that it no longer has what it once confirmed, if those are its latest.
pub fn deletions<'a>(records: &'a [Record], key: &RecordKey) -> impl Iterator<Item = &'a Record> {
    let confirmations = move || on(records, key).filter(|it| it.is_confirmation());
    on(records, key).filter(move |denial| {
        denial.status == Status::Missing
            && confirmations().any(|it| concerns(denial, it))
            && confirmations().all(|it| it.at <= denial.at)
    })
}

/// Whether the registry has confirmed to this node since `denial`.
pub fn is_overtaken(denial: &Record, records: &[Record]) -> bool {
    let is_proof = |it: &Record| it.is_confirmation() && !it.is_relayed && it.status != Status::ServesBlobs;
    on(records, &denial.key).any(|it| is_proof(it) && concerns(denial, it) && it.at > denial.at)
}

/// A denial to an anonymous request says nothing about private content.
fn concerns(denial: &Record, confirmation: &Record) -> bool {
    denial.visibility != Visibility::Anyone || confirmation.visibility == Visibility::Anyone
}

fn on<'a>(records: &'a [Record], key: &RecordKey) -> impl Iterator<Item = &'a Record> {
    records.iter().filter(move |record| record.key == *key)
}

#[cfg(test)]
mod tests;
