//! What went wrong, in words that are safe to log.
//!
//! object_store's own messages hold whole response bodies, and S3 repeats the request in some, session token and all.
//! It keeps the status and the body private, so they are read back from its text.

use std::{fmt, iter::successors, sync::Arc, time::Duration};

use object_store::client::{HttpError, HttpErrorKind};

const LONGEST_REMARK: usize = 200;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub problem: Problem,
    status: Option<u16>,
    message: Arc<str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Problem {
    Unreachable,
    Slow,
    /// No credentials were given, and the cloud's metadata service has none either.
    NoCredentials,
    /// The credentials are wrong, or do not allow the request.
    Refused,
    NoSuchBucket,
    WrongRegion,
    Misconfigured,
    /// An object is not what its name says.
    Damaged,
    /// Any other error of the store.
    Failing,
    /// This node cannot read what it was to upload.
    Local,
}

impl Problem {
    /// What an operator can do about it.
    pub fn fix(self) -> &'static str {
        match self {
            Self::Unreachable => {
                "check bucket.endpoint, upstream.ca_files, and this node's route or proxy to it"
            }
            Self::Slow => "check this node's route or proxy to the bucket, or raise bucket.timeout",
            Self::NoCredentials => "give it keys or a workload identity, as docs/bucket.md shows",
            Self::Refused => "check the credentials, and let them list, read, write and delete objects there",
            Self::NoSuchBucket => "create the bucket, or correct bucket.url",
            Self::WrongRegion => "set AWS_REGION to the bucket's region",
            Self::Misconfigured => "correct that setting or variable",
            Self::Damaged => "the node uploads it again; if this recurs, see what else writes to the bucket",
            Self::Failing => "see the store's own log or status page",
            Self::Local => "look for I/O errors in the node's kernel log",
        }
    }
}

impl Error {
    pub fn new(problem: Problem, message: impl fmt::Display) -> Self {
        Self { problem, status: None, message: message.to_string().into() }
    }

    pub(crate) fn slow(limit: Duration) -> Self {
        Self::new(
            Problem::Slow,
            format_args!("the bucket gave no answer within {:.1} s", limit.as_secs_f64()),
        )
    }

    /// The bucket works, and lacks the object or the range that was asked for.
    pub(crate) fn is_absence(&self) -> bool {
        self.problem == Problem::Failing && matches!(self.status, Some(404 | 416))
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// One short line, without the queries of any URLs in it.
fn remark(text: &str) -> String {
    let words = text.split_whitespace().map(|word| word.split('?').next().unwrap_or_default());
    words.collect::<Vec<_>>().join(" ").chars().filter(|c| !c.is_control()).take(LONGEST_REMARK).collect()
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        let causes = || successors(Some(&error as &(dyn std::error::Error + 'static)), |it| it.source());
        let text = error.to_string();
        let request = between(&text, "Error performing ", " in ").unwrap_or_default();
        let server = between(request, "://", "/").unwrap_or("the bucket");
        let status = between(&text, "status code: ", " ").and_then(|status| status.parse::<u16>().ok());
        let code = between(&text, "<Code>", "</Code>").unwrap_or_default();
        let transport = causes().find_map(|cause| cause.downcast_ref::<HttpError>()).map(HttpError::kind);

        let problem = match (status, code, transport) {
            _ if server.starts_with("169.254.169.254") || server == "metadata.google.internal" => {
                Problem::NoCredentials
            }
            (_, "NoSuchBucket" | "ContainerNotFound", _) => Problem::NoSuchBucket,
            (_, "AuthorizationHeaderMalformed" | "PermanentRedirect", _) => Problem::WrongRegion,
            _ if text.contains("incorrectly configured region") => Problem::WrongRegion,
            (Some(401 | 403), ..) | (_, "ExpiredToken" | "InvalidToken", _) => Problem::Refused,
            (.., Some(HttpErrorKind::Timeout)) => Problem::Slow,
            (.., Some(HttpErrorKind::Connect)) => Problem::Unreachable,
            _ => Problem::Failing,
        };
        let message = match status {
            Some(status) => {
                let said = between(&text, "<Message>", "</Message>").unwrap_or_default();
                format!("{server} answered {status} {}", remark(&format!("{code}: {said}")))
            }
            None => format!("{server}: {}", remark(&causes().last().unwrap_or(&error).to_string())),
        };
        let message = message.trim_end_matches([' ', ':']);
        let message = match problem {
            Problem::NoCredentials => format!("found no credentials; {message}"),
            _ => message.into(),
        };
        Self { problem, status, message: message.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> (Problem, String) {
        let error = Error::from(object_store::Error::Generic { store: "S3", source: text.into() });
        (error.problem, error.to_string())
    }

    #[test]
    fn only_the_server_the_status_the_code_and_the_message_are_kept() {
        let text = "Error performing GET https://s3.example/a?sig=secret in 1ms - Server returned non-2xx status \
                    code: 403 Forbidden: <Error><Code>SignatureDoesNotMatch</Code><Message>It\ndiffers.</Message>\
                    <CanonicalRequest>x-amz-security-token:secret</CanonicalRequest></Error>";
        let expected = "s3.example answered 403 SignatureDoesNotMatch: It differs.";
        assert_eq!(read(text), (Problem::Refused, expected.into()));
        assert!(!read("cannot use https://s3.example/a?sig=secret").1.contains("secret"));
    }

    #[test]
    fn a_failure_of_the_metadata_service_means_that_credentials_are_missing() {
        let text = "Error performing PUT http://169.254.169.254/latest/api/token in 1s - HTTP error";
        assert_eq!(read(text).0, Problem::NoCredentials);
    }
}
