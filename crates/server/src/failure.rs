//! The one place where an error becomes an OCI response.

use http::{StatusCode, header};
use hyper::ext::ReasonPhrase;
use nearpull_cache::Error;
use nearpull_oci::{ErrorBody, ErrorCode, Registry, Resource, RouteError};
use nearpull_upstream::Side;

use crate::body::{JSON, Response, respond, set, whole};

const LONGEST_REASON: usize = 400;

pub fn error(status: StatusCode, code: ErrorCode, message: &str) -> Response {
    respond(status, JSON, whole(ErrorBody::render(code, message)))
}

pub fn not_found(resource: &Resource, message: &str) -> Response {
    error(StatusCode::NOT_FOUND, unknown(resource), message)
}

fn unknown(resource: &Resource) -> ErrorCode {
    match resource {
        Resource::Blob(_) => ErrorCode::BlobUnknown,
        Resource::Manifest(_) | Resource::Referrers(_) => ErrorCode::ManifestUnknown,
        Resource::Tags => ErrorCode::NameUnknown,
    }
}

pub fn of_route(mistake: &RouteError) -> Response {
    let (status, code) = match mistake {
        RouteError::Unknown => (StatusCode::NOT_FOUND, ErrorCode::Unsupported),
        RouteError::Name(_) => (StatusCode::BAD_REQUEST, ErrorCode::NameInvalid),
        // The spec's conformance suite demands 404 for a tag that cannot exist.
        RouteError::Tag(_) => (StatusCode::NOT_FOUND, ErrorCode::ManifestUnknown),
        RouteError::Digest(_) => (StatusCode::BAD_REQUEST, ErrorCode::DigestInvalid),
    };
    error(status, code, &mistake.to_string())
}

/// The registry's answers keep their status, since the runtime shows it to the user. Its failures become 502 or 504.
pub fn of_cache(failure: &Error, resource: &Resource, has_credential: bool) -> Response {
    let status = match failure {
        // Only a 401 makes the runtime bring the pod's secret. A refusal of that is relayed as it is.
        Error::Refused(refusal) if refusal.challenge.is_some() && !has_credential => StatusCode::UNAUTHORIZED,
        Error::Refused(refusal) => refusal.status,
        // containerd would repeat a 408 five times before it falls back.
        Error::Status { status: StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT, .. }
        | Error::Timeout(_) => StatusCode::GATEWAY_TIMEOUT,
        Error::Status { status, retry_after, .. } if status.is_client_error() || retry_after.is_some() => {
            *status
        }
        Error::Forbidden(_) | Error::LoginWanted(_) => StatusCode::FORBIDDEN,
        Error::Busy => StatusCode::SERVICE_UNAVAILABLE,
        // Every client goes on to its next host at once.
        Error::SteppedAside(_) => StatusCode::NOT_FOUND,
        Error::Status { .. }
        | Error::Unreachable(_)
        | Error::Broken(_)
        | Error::WrongRange(_)
        | Error::WrongContent(_)
        | Error::Misconfigured(_) => StatusCode::BAD_GATEWAY,
    };
    let given = if let Error::Status { body, .. } = failure { body.code } else { None };
    let code = match status {
        StatusCode::UNAUTHORIZED => ErrorCode::Unauthorized,
        StatusCode::FORBIDDEN => ErrorCode::Denied,
        StatusCode::TOO_MANY_REQUESTS => ErrorCode::TooManyRequests,
        StatusCode::NOT_FOUND => given.unwrap_or(unknown(resource)),
        _ if status.is_client_error() => given.unwrap_or(ErrorCode::Unsupported),
        _ => ErrorCode::Unavailable,
    };

    let mut response = error(status, code, &failure.to_string());
    match failure {
        Error::Refused(refusal) => {
            for challenge in refusal.challenge.iter().flat_map(|challenge| challenge.headers()) {
                response.headers_mut().append(header::WWW_AUTHENTICATE, challenge.clone());
            }
        }
        Error::Status { retry_after: Some(wait), .. } => {
            set(&mut response, header::RETRY_AFTER, wait.as_secs_f64().ceil())
        }
        _ => {}
    }
    response
}

/// Names the registry and the cause in the status line. When every host has failed, containerd reports the first
/// one's address and status line, and that is all that the pod's event shows: the answer to a HEAD has no body.
pub fn explain(response: &mut Response, registry: &Registry, failure: &Error) {
    let status = response.status();
    // containerd words these two itself, and they are part of many a good pull.
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::NOT_FOUND) {
        return;
    }
    let summary = match failure.side() {
        Side::Upstream => format!("the registry {registry} is unavailable"),
        Side::Caller => format!("the registry {registry} refused the request"),
        Side::Nearpull => format!("nearpull did not ask the registry {registry}"),
    };
    // The usual words come first, for those who search events for them. The cause may hold the registry's own text.
    let text = format!("{}: {summary}: {failure}", status.canonical_reason().unwrap_or("Error"));
    let printable = text.chars().map(|it| if it.is_ascii_graphic() { it } else { ' ' });
    if let Ok(reason) = ReasonPhrase::try_from(printable.take(LONGEST_REASON).collect::<String>()) {
        response.extensions_mut().insert(reason);
    }
}
