pub mod agent;
pub mod r#await;
pub mod bucket;
pub mod cleanup;
mod cluster;
pub mod completions;
mod config_args;
pub mod doctor;
pub mod guard;
pub mod install;
mod kubernetes;
pub mod ls;
pub mod pod;
pub mod pulls;
pub mod serve;
pub mod status;
mod table;
pub mod warm;

use std::io::{self, Write};

/// Runs `work` on this thread alone.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A stalled disk or name lookup must not keep the process from ending.
    runtime.shutdown_background();
    outcome
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}
