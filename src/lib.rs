//! The `nearpull` program: its command line, its configuration, and the wiring of the crates.
//!
//! It is a library only so that tests, examples and fuzz targets can run the same code as the binary.

mod cli;
mod commands;
pub mod config;
mod logging;

use std::{
    io::{self, Write},
    process::ExitCode,
};

/// The definition of the command line, from which the manual's reference is generated.
pub fn command_line() -> clap::Command {
    cli::Cli::with_examples()
}

pub fn main() -> ExitCode {
    let Err(error) = cli::Cli::from_arguments().run() else { return ExitCode::SUCCESS };
    // As in `nearpull ls | head`: the reader has what it wanted.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "nearpull: {error:#}");
    ExitCode::FAILURE
}
