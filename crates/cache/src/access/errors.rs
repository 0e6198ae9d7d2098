//! What a registry's errors mean for access.

use http::StatusCode;
use nearpull_policy::{Health, Status};
use nearpull_upstream::{Error, Side};

use crate::query::Caller;

/// `None` if the error is final: a policy block, or a refusal of the caller's own credential.
pub fn health_after(error: &Error, caller: &Caller) -> Option<Health> {
    match error {
        _ if error.is_outage() => Some(Health::Down),
        _ if status_of(error) == Some(Status::Missing) => Some(Health::Missing),
        Error::Refused(refusal)
            if refusal.status == StatusCode::UNAUTHORIZED && caller.credential.is_none() =>
        {
            Some(Health::Unauthorized)
        }
        // nearpull has asked for the login, and a caller with a useless one is no worse off than one with none.
        Error::Refused(_) if caller.credential.as_ref().is_some_and(|it| it.login().is_some()) => {
            Some(Health::Unauthorized)
        }
        _ => None,
    }
}

/// What an error says about the tag or object that was asked for, if anything.
pub fn status_of(error: &Error) -> Option<Status> {
    match error.status()?.as_u16() {
        404 | 410 => Some(Status::Missing),
        // These are about the caller, the request's form or the server's load.
        400 | 401 | 405 | 406 | 408 | 414 | 416 | 429 | 431 => None,
        400..500 => Some(Status::Refused),
        _ => None,
    }
}

/// Whether the registry has blocked the object itself. A 403 may be that too, but is also what a stranger gets.
pub fn is_policy_block(error: &Error) -> bool {
    status_of(error) == Some(Status::Refused) && !matches!(error, Error::Refused(_))
}

/// Whether `error` says that the object is gone or blocked, rather than something about this caller's login.
/// Only a block withdraws what `is_kept`.
pub fn withdraws_object(error: &Error, caller: &Caller, is_kept: bool) -> bool {
    match error {
        _ if is_kept && status_of(error) != Some(Status::Refused) => false,
        Error::Refused(refusal) => refusal.status == StatusCode::FORBIDDEN && caller.credential.is_none(),
        _ => error.side() == Side::Caller,
    }
}
