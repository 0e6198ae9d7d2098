//! The command line. Each command's flags and work are in `commands`.

mod plugin;

use std::env;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("NEARPULL_COMMIT"), ")");

/// Each is shown in the help of the command that it starts with.
const EXAMPLES: &[&str] = &[
    "serve",
    "serve --config /etc/nearpull/nearpull.toml",
    "serve --listen 127.0.0.1:5000 --cache-dir /mnt/nvme/nearpull",
    "status",
    "status --json | jq .pulls.day",
    "pulls",
    "pulls --cluster --pod shop/web-0",
    "pulls --pod shop/web-0",
    "pulls ghcr.io/org/app:1.4 --json",
    "status --cluster",
    "status --cluster --json | jq '.nodes[].name'",
    "ls",
    "ls --cluster ghcr.io/org/app:1.4",
    "ls --quiet | grep ^ghcr.io/ | xargs nearpull rm",
    "doctor",
    "doctor --cluster",
    "doctor ghcr.io/org/app:1.4",
    "warm nginx:1.27 ghcr.io/org/app:1.4",
    "warm --platform linux/arm64 nginx:1.27",
    "pin registry.k8s.io/pause:3.10",
    "unpin registry.k8s.io/pause:3.10",
    "rm nginx:1.27",
    "rm --everywhere docker.io/bitnami/redis:7.4",
    "bucket prune --unused-for 30d --dry-run",
    "bucket prune --unused-for 30d --config /etc/nearpull/nearpull.toml",
    "install --dry-run",
    "install --runtime crio",
    "install --print talos",
    "uninstall --dry-run",
    "uninstall --purge",
    "agent --config /etc/nearpull/nearpull.toml",
    "agent --node-name worker-1 --kubeconfig /etc/nearpull/kubeconfig",
    "await --timeout 10m",
    "await --list hub/notebooks --scheduling-wait -1",
    "guard --namespace nearpull --peer-secret nearpull-peer",
    "probe --config /etc/nearpull/nearpull.toml",
    "completions bash > /etc/bash_completion.d/nearpull",
    "completions zsh > ~/.zfunc/_nearpull",
    "completions fish > ~/.config/fish/completions/nearpull.fish",
];

/// A node-local pull-through registry proxy
#[derive(Parser)]
#[command(name = "nearpull", version = VERSION, after_help = "\
Examples:
  nearpull serve
  curl -i http://localhost:7439/v2/docker.io/library/alpine/manifests/3
  nearpull status
  nearpull doctor --cluster")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(commands::serve::Serve),
    Status(commands::status::Status),
    Pulls(commands::pulls::Pulls),
    Ls(commands::ls::Ls),
    Doctor(commands::doctor::Doctor),
    /// Fetch images into this node's cache
    Warm(commands::warm::Warm),
    /// Fetch images and protect them from eviction
    Pin(commands::warm::Warm),
    /// Let pinned images be evicted again
    Unpin(commands::warm::Images),
    /// Delete images from this node's cache, or from every node's and the bucket
    Rm(commands::warm::Remove),
    #[command(subcommand)]
    Bucket(commands::bucket::Bucket),
    Install(commands::install::Install),
    Uninstall(commands::install::Uninstall),
    Agent(commands::agent::Agent),
    Await(commands::r#await::Await),
    Guard(commands::guard::Guard),
    Probe(commands::serve::Probe),
    Completions(commands::completions::Completions),
    Cleanup(commands::cleanup::Cleanup),
    #[command(subcommand, hide = true)]
    Pod(commands::pod::Pod),
    /// Extract one layer for the agent, which starts this command itself
    #[command(hide = true)]
    Extract,
}

impl Cli {
    pub fn with_examples() -> clap::Command {
        Self::command().mut_subcommands(with_examples)
    }

    /// Exits after a mistake in the arguments, or after the help.
    pub fn from_arguments() -> Self {
        let (program, arguments) = (Self::with_examples(), Vec::from_iter(env::args_os()));
        let (program, arguments) = match plugin::is_invoked(&arguments) {
            true => plugin::adapt(program, arguments).unwrap_or_else(|error| error.exit()),
            false => (program, arguments),
        };
        let matches = program.get_matches_from(arguments);
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Serve(command) => command.run(),
            Command::Status(command) => command.run(),
            Command::Pulls(command) => command.run(),
            Command::Ls(command) => command.run(),
            Command::Doctor(command) => command.run(),
            Command::Warm(command) => command.warm(),
            Command::Pin(command) => command.pin(),
            Command::Unpin(command) => command.unpin(),
            Command::Rm(command) => command.run(),
            Command::Bucket(command) => command.run(),
            Command::Install(command) => command.run(),
            Command::Uninstall(command) => command.run(),
            Command::Agent(command) => command.run(),
            Command::Await(command) => command.run(),
            Command::Guard(command) => command.run(),
            Command::Probe(command) => command.run(),
            Command::Completions(command) => command.run(Self::command()),
            Command::Cleanup(command) => command.run(),
            Command::Pod(command) => command.run(),
            Command::Extract => nearpull_layer::run_child(),
        }
    }
}

fn with_examples(command: clap::Command) -> clap::Command {
    let own = EXAMPLES.iter().filter(|example| example.split(' ').next() == Some(command.get_name()));
    let lines: String = own.map(|example| format!("\n  nearpull {example}")).collect();
    if lines.is_empty() { command } else { command.after_help(format!("Examples:{lines}")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_parses() {
        for example in EXAMPLES {
            let words = example.split(' ').take_while(|word| !["|", ">"].contains(word));
            let parsed = Cli::try_parse_from(["nearpull"].into_iter().chain(words));
            assert_eq!(parsed.err().map(|error| error.to_string()), None, "{example}");
        }
    }

    #[test]
    fn every_command_in_the_help_has_an_example() {
        let program = Cli::command().mut_subcommands(with_examples);
        for command in program.get_subcommands().filter(|command| !command.is_hide_set()) {
            assert!(command.get_after_help().is_some(), "{command}");
        }
    }
}
