//! Logs go to standard error through a bounded queue, so that a log reader that stops cannot stop a pull.

use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

const QUEUED_LINES: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Settings {
    pub level: Level,
    pub format: Format,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

/// Starts logging. Dropping the guard writes out what is queued.
pub fn start(settings: Settings) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(io::stderr());
    // Libraries stay at warnings whatever the level: their debug lines can hold URLs and headers.
    let filter =
        Targets::new().with_target("nearpull", settings.level).with_default(settings.level.min(Level::WARN));
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = match settings.format {
        Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    guard
}
