//! The rules for serving on a registry's earlier answers, when it gives no yes now. No I/O.
//!
//! They weigh statements: this node's own, and second-hand ones from peers and the bucket.
//!
//! - The newest confirmation wins, and any denial since then cancels it.
//! - A first-hand denial cancels every second-hand confirmation, whatever its date, until the registry itself has
//!   confirmed again.
//! - For a kept repository only a policy block cancels. A deletion does not.

use std::time::SystemTime;

use http::StatusCode;
use nearpull_oci::{MAX_MANIFEST_SIZE, Name};
use nearpull_store::{Said, SeenBy, Statement, Topic};
use nearpull_upstream::Error;

use crate::query::Caller;

const LONGEST_MEDIA_TYPE: usize = 255;

/// Why the registry has not said yes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// It is unreachable, slow, failing or throttling.
    Outage,
    /// It answered 404 or 410.
    Missing,
    /// It answered 401 to a caller with no credential, as Docker Hub does for a removed repository.
    Unauthorized,
}

impl Cause {
    /// `None` if the error is final: a policy block, or a refusal of the caller's own credential.
    pub fn of(error: &Error, caller: &Caller) -> Option<Self> {
        match error {
            _ if error.is_outage() => Some(Self::Outage),
            _ if said_by(error) == Some(Said::Missing) => Some(Self::Missing),
            Error::Refused(refusal)
                if refusal.status == StatusCode::UNAUTHORIZED && caller.credential.is_none() =>
            {
                Some(Self::Unauthorized)
            }
            _ => None,
        }
    }
}

/// What an error says about the tag or object that was asked for, if anything.
pub fn said_by(error: &Error) -> Option<Said> {
    match error.status()?.as_u16() {
        404 | 410 => Some(Said::Missing),
        // These are about the caller, the request's form or the server's load.
        400 | 401 | 405 | 406 | 408 | 414 | 416 | 429 | 431 => None,
        400..500 => Some(Said::Refused),
        _ => None,
    }
}

/// Whether the registry has blocked the object itself. A 403 may be that too, but is also what a stranger gets.
pub fn is_policy_block(error: &Error) -> bool {
    said_by(error) == Some(Said::Refused) && !matches!(error, Error::Refused(_))
}

/// One request for a manifest or a blob.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub cause: Cause,
    pub is_kept: bool,
    pub challenge_first: bool,
    /// Present if the caller may read kept private content that the registry showed to this identity or a wider one.
    pub private: Option<SeenBy>,
}

/// The confirmation on which the object of `topic` may be served.
pub fn for_object<'a>(statements: &'a [Statement], topic: &Topic, case: Case) -> Option<&'a Statement> {
    if case.cause != Cause::Outage && !case.is_kept {
        return None;
    }
    let is_public = standing(statements, &Topic::Repository, false).next().is_some();
    let opens = |confirmation: &&Statement| match confirmation.to {
        SeenBy::Anyone if is_public || case.is_kept => true,
        // With `challenge_first`, public images are fetched with callers' credentials too.
        SeenBy::Credential if is_public && case.challenge_first && case.cause == Cause::Outage => true,
        to => case.is_kept && case.private.is_some_and(|least| to >= least),
    };
    let opening = standing(statements, topic, case.is_kept).filter(opens);
    opening.max_by_key(|confirmation| (!confirmation.is_second_hand, confirmation.to))
}

/// What the tag of `topic` may be taken to mean: the newest meaning, then this node's own if that differs. It opens
/// nothing, since the manifest needs a grant of its own.
pub fn for_tag<'a>(
    statements: &'a [Statement],
    topic: &Topic,
    cause: Cause,
    is_kept: bool,
) -> Vec<&'a Statement> {
    let meanings = || standing(statements, topic, is_kept).filter(|_| is_kept || cause == Cause::Outage);
    let newest = meanings().max_by_key(|meaning| (meaning.at, !meaning.is_second_hand));
    let own = meanings().find(|it| !it.is_second_hand && newest.is_some_and(|newest| newest.said != it.said));
    newest.into_iter().chain(own).collect()
}

/// The registry's word that it no longer has what it once confirmed, if that is its latest.
pub fn deletions<'a>(statements: &'a [Statement], topic: &Topic) -> impl Iterator<Item = &'a Statement> {
    let confirmations = move || on(statements, topic).filter(|it| it.is_confirmation());
    on(statements, topic).filter(move |denial| {
        denial.said == Said::Missing
            && confirmations().any(|it| concerns(denial, it))
            && confirmations().all(|it| it.at <= denial.at)
    })
}

/// Whether a statement that a stand-in has sent counts for anything.
pub fn is_admissible(
    statement: &Statement,
    name: &Name,
    topic: &Topic,
    is_kept: bool,
    now: SystemTime,
) -> bool {
    let is_well_formed = match (&statement.topic, &statement.said) {
        (Topic::Repository, Said::Yes | Said::Refused) => statement.to == SeenBy::Anyone,
        (Topic::Repository, _) | (Topic::Tag { .. }, Said::Yes) => false,
        (Topic::Tag { .. }, Said::Means { media_type, size, .. }) => {
            (1..=MAX_MANIFEST_SIZE as u64).contains(size)
                && media_type.len() <= LONGEST_MEDIA_TYPE
                && !media_type.contains(char::is_control)
        }
        (_, said) => !matches!(said, Said::Means { .. }),
    };
    is_well_formed
        && statement.name == *name
        && (statement.topic == *topic || statement.topic == Topic::Repository)
        && statement.at <= now
        && may_travel(statement, is_kept)
}

/// Second-hand word goes no further, with two exceptions. A kept image must outlive the nodes that heard the registry.
/// And most nodes have their blobs from a peer, so few have heard about those themselves.
pub fn may_travel(statement: &Statement, is_kept: bool) -> bool {
    !statement.is_second_hand || is_kept || matches!(statement.topic, Topic::Blob(_))
}

fn on<'a>(statements: &'a [Statement], topic: &Topic) -> impl Iterator<Item = &'a Statement> {
    statements.iter().filter(move |statement| statement.topic == *topic)
}

/// A denial to an anonymous request says nothing about private content.
fn concerns(denial: &Statement, confirmation: &Statement) -> bool {
    denial.to != SeenBy::Anyone || confirmation.to == SeenBy::Anyone
}

/// Whether the registry has itself confirmed since this denial.
pub fn is_overtaken(denial: &Statement, statements: &[Statement]) -> bool {
    on(statements, &denial.topic)
        .any(|it| it.is_confirmation() && !it.is_second_hand && concerns(denial, it) && it.at > denial.at)
}

/// The confirmations on `topic` that no denial cancels.
fn standing<'a>(
    statements: &'a [Statement],
    topic: &Topic,
    is_kept: bool,
) -> impl Iterator<Item = &'a Statement> {
    let cancels = move |denial: &Statement, confirmation: &Statement| {
        let outranks =
            confirmation.is_second_hand && !denial.is_second_hand && !is_overtaken(denial, statements);
        (denial.said == Said::Refused || (denial.said == Said::Missing && !is_kept))
            && concerns(denial, confirmation)
            && (denial.at >= confirmation.at || outranks)
    };
    on(statements, topic)
        .filter(move |it| it.is_confirmation() && !on(statements, topic).any(|denial| cancels(denial, it)))
}

#[cfg(test)]
mod tests;
