//! Kept private images: asking a caller for its login, and checking that when the registry cannot.

use nearpull_oci::Name;
use nearpull_policy::{Health, RecordKey, Status, Visibility};
use nearpull_upstream::Error;

use super::{Access, SendOptions};
use crate::query::{Caller, Query, Unasked};

fn login_wanted(name: &Name) -> Error {
    Error::LoginWanted(format!("{name} is private").into())
}

impl Access {
    /// Only a login can be recognised later, and the registry's own challenge would bring a token. containerd is
    /// asked at once, so that in an outage it waits for the registry only once.
    pub async fn ask_for_login(&self, caller: &Caller, name: &Name) -> Result<(), Error> {
        let is_wanted = caller.unasked == Some(Unasked::Containerd)
            && self.may_ask_for_login(caller, name).await
            && self.store.verifiers(name).await.has_accepted_any();
        if is_wanted { Err(login_wanted(name)) } else { Ok(()) }
    }

    /// The same for any caller who would otherwise get nothing, once the repository is known to be private.
    pub(super) async fn login_instead(
        &self,
        (caller, name, key): (&Caller, &Name, &RecordKey),
        was_refused: bool,
    ) -> Option<Error> {
        if !self.may_ask_for_login(caller, name).await {
            return None;
        }
        let records = self.records.held(name, key).await.records;
        let is_private = records.iter().any(|it| it.is_confirmation() && it.visibility != Visibility::Anyone)
            && !records.iter().any(|it| it.key == RecordKey::Repository && it.status == Status::Present);
        (was_refused || is_private).then(|| login_wanted(name))
    }

    async fn may_ask_for_login(&self, caller: &Caller, name: &Name) -> bool {
        caller.unasked.is_some()
            && self.records.keeps_private(name)
            && !self.authorities.may_use_node(caller, name)
            && !self.was_public(name).await
    }

    /// Whether the registry has accepted an identity of the caller. One that has only lost the object can still be asked.
    pub(super) async fn is_verified(
        &self,
        query: &Query,
        health: Health,
        options: Option<SendOptions>,
    ) -> bool {
        let (Query { caller, name, .. }, key, verifiers) =
            (query, query.record_key(), self.recorder.verifiers());
        if (caller.credential.is_some() && verifiers.opens(caller.credential.as_ref(), name, &key).await)
            || (self.authorities.may_use_node(caller, name) && verifiers.opens(None, name, &key).await)
        {
            return true;
        }
        match options.filter(|_| health == Health::Missing) {
            Some(options) => self.prober.reads_repository(query, options).await,
            None => false,
        }
    }

    /// Waits for the registry's answers to logins to be written down.
    pub async fn settle(&self) {
        self.recorder.verifiers().settle().await;
    }
}
