//! Whether the bucket can be read and written. Never a failure: without it, pulls go to the registry.

use nearpull_admin::{BucketProblem, BucketStatus, Status};
use nearpull_bucket::{Bucket, Problem};

use super::{Check, Finding};
use crate::{commands::table::count, config::Config};

const BUCKET: Check = Check("bucket");

/// `doctor` writes nothing, so only the proxy can tell whether uploads work.
pub async fn examine(config: &Config, status: Option<&Status>) -> Vec<Finding> {
    let of_proxy = status.and_then(|status| status.bucket.as_ref());
    let Some(bucket) = config.bucket.clone().map(Bucket::new) else {
        return of_proxy.map(|status| of_status(status, None)).unwrap_or_default();
    };
    let (url, problem) = (bucket.url(), bucket.check().await.err());
    let mut findings = vec![match &problem {
        None => BUCKET.ok(format_args!("{url} can be read")),
        Some(error) => BUCKET.warn(format_args!("cannot read {url}: {error}"), error.problem.fix()),
    }];
    match of_proxy {
        Some(status) => findings.extend(of_status(status, problem.map(|it| it.to_string()).as_deref())),
        None if status.is_some() => {
            findings
                .push(BUCKET.warn("the proxy runs without it", "restart the proxy with this configuration"));
        }
        None => {}
    }
    findings
}

/// A problem that has been `named` already is not repeated.
fn of_status(status: &BucketStatus, named: Option<&str>) -> Vec<Finding> {
    let warn = |what: &str, problem: &Option<BucketProblem>| {
        let BucketProblem { cause, fix } = problem.as_ref().filter(|it| Some(&*it.cause) != named)?;
        Some(BUCKET.warn(format_args!("the proxy's latest {what} failed: {cause}"), fix))
    };
    let working = status.write_problem.is_none().then(|| {
        BUCKET.ok(format_args!("{} uploaded to {} so far", count(status.images, "image"), status.url))
    });
    let damaged = (status.damaged > 0).then(|| {
        BUCKET.warn(
            format_args!("it has sent {}", count(status.damaged, "damaged object")),
            Problem::Damaged.fix(),
        )
    });
    let skipped = (status.skipped > 0).then(|| {
        let fix = "look for \"cannot put an image in the bucket\" in the proxy's log";
        BUCKET.warn(format_args!("{} could not be uploaded", count(status.skipped, "image")), fix)
    });
    [warn("read", &status.read_problem), warn("upload", &status.write_problem), working, damaged, skipped]
        .into_iter()
        .flatten()
        .collect()
}
