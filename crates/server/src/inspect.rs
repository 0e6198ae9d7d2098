//! The read-only questions of the `--cluster` commands. `nearpull_admin::inspect` says what each means.

use std::{
    process::Stdio,
    time::{Duration, SystemTime},
};

use futures_util::future::OptionFuture;
use http::StatusCode;
use hyper::body::Incoming;
use nearpull_admin::{
    Finding, ImageFilter, PullQuery,
    inspect::{self, DoctorRequest, Summary, SummaryRequest},
};
use tokio::{process::Command, sync::Semaphore, time::timeout};

use crate::{
    admin::{bucket, status},
    body::{Response, TEXT, json, read_json, respond, whole},
    state::State,
};

/// Longer than any caller waits.
const DEADLINE: Duration = Duration::from_secs(70);
/// For the questions that read the disk or start a process, so that they never crowd out pulls.
static COSTLY: Semaphore = Semaphore::const_new(2);

pub async fn answer(state: &State, path: &str, body: Incoming) -> Response {
    let outcome = timeout(DEADLINE, route(state, path, body)).await;
    match outcome.unwrap_or_else(|late| Err(late.to_string())) {
        Ok(response) => response,
        Err(problem) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, whole(problem)),
    }
}

async fn route(state: &State, path: &str, body: Incoming) -> Result<Response, String> {
    if path == inspect::SUMMARY {
        return Ok(json(&summary(state, read_json(body).await?).await));
    }
    let _permit = COSTLY.acquire().await;
    Ok(match path {
        inspect::DOCTOR => json(&doctor(state, read_json(body).await?).await?),
        inspect::IMAGES => {
            let filter: Option<ImageFilter> = read_json(body).await?;
            let mut images = status::images(state).await.map_err(|error| error.to_string())?;
            images.retain(|cached| {
                filter.as_ref().is_none_or(|filter| filter.finds(&cached.image, &cached.digest))
            });
            json(&images)
        }
        inspect::BUCKET => {
            let request = read_json(body).await?;
            json(
                &OptionFuture::from(state.images.uploads().map(|uploads| bucket::list(uploads, request)))
                    .await,
            )
        }
        inspect::PULLS | inspect::PULL_TIMES => {
            let query: PullQuery = read_json(body).await?;
            let records = state.history.pulls.read(query).await;
            match path {
                inspect::PULLS => json(&records),
                _ => json(&Vec::from_iter(records.iter().map(|record| record.started))),
            }
        }
        _ => respond(StatusCode::NOT_FOUND, TEXT, whole("this version has no such question")),
    })
}

async fn summary(state: &State, SummaryRequest { known }: SummaryRequest) -> Summary {
    let status = status::status(state).await;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    Summary {
        attention: status.attention(now),
        cached: status.disk.stored,
        pulls: (known.as_ref() != Some(&status.pulls.all)).then(|| state.history.pulls.timeline()),
        version: status.version,
    }
}

/// `doctor` runs in a process of its own, as it does under `kubectl exec`, so that it cannot disturb the proxy.
async fn doctor(state: &State, request: DoctorRequest) -> Result<Vec<Finding>, String> {
    let mut command = Command::new("/proc/self/exe");
    command.args(["doctor", "--json", &format!("--registry-timeout={}ms", request.registry_timeout_ms)]);
    command.args(&state.settings.config_flags).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(|error| format!("cannot run doctor: {error}"))?;
    // A failed check makes it exit with an error too, so only the output tells.
    serde_json::from_slice(&output.stdout).map_err(|_| {
        format!("doctor ended with {}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim())
    })
}
