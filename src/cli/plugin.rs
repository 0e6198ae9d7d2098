//! `kubectl nearpull`: this program under the name `kubectl-nearpull`, where every command is about the cluster.

use std::{ffi::OsString, path::Path};

use clap::{Command, error::ErrorKind};

const NAME: &str = "kubectl-nearpull";
/// These are given `--cluster`.
const VIEWS: [&str; 4] = ["status", "doctor", "ls", "pulls"];
/// These need no node either.
const OTHERS: [&str; 2] = ["await", "help"];
/// kubectl's users write these before the command as often as after it.
const LEADING_FLAGS: [&str; 4] = ["-n", "--namespace", "--context", "--kubeconfig"];

pub fn is_invoked(arguments: &[OsString]) -> bool {
    arguments.first().and_then(|program| Path::new(program).file_name()).is_some_and(|name| name == NAME)
}

/// The program and the arguments that the plug-in's arguments stand for.
pub fn adapt(
    program: Command,
    mut arguments: Vec<OsString>,
) -> Result<(Command, Vec<OsString>), clap::Error> {
    let is_offered = |name: &str| VIEWS.contains(&name) || OTHERS.contains(&name);
    let mut program = program
        .bin_name("kubectl nearpull")
        .after_help("Examples:\n  kubectl nearpull status\n  kubectl nearpull pulls --pod shop/web-0")
        .mut_subcommands(|command| if is_offered(command.get_name()) { command } else { command.hide(true) });

    let mut place = 1;
    while let Some(flag) = arguments.get(place).and_then(|it| it.to_str()).filter(|it| it.starts_with('-')) {
        place += if LEADING_FLAGS.contains(&flag) { 2 } else { 1 };
    }
    let Some(name) = arguments.get(place).and_then(|name| name.to_str()).map(str::to_owned) else {
        return Ok((program, arguments));
    };
    if program.find_subcommand(&name).is_some() && !is_offered(&name) {
        let message = format!("`{name}` works on one machine: run `nearpull {name}` there");
        return Err(program.error(ErrorKind::InvalidSubcommand, message));
    }
    arguments[1..=place].rotate_right(1);
    if VIEWS.contains(&name.as_str()) && !arguments.contains(&"--cluster".into()) {
        arguments.insert(2, "--cluster".into());
    }
    Ok((program, arguments))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    fn adapted(line: &str) -> Option<String> {
        let arguments =
            Vec::from_iter(["/bin/kubectl-nearpull"].into_iter().chain(line.split(' ')).map(Into::into));
        assert!(is_invoked(&arguments));
        let (_, arguments) = adapt(Cli::command(), arguments).ok()?;
        arguments[1..].join(" ".as_ref()).into_string().ok()
    }

    #[test]
    fn commands_are_about_the_cluster_wherever_the_flags_stand() {
        for (line, meaning) in [
            ("ls nginx", "ls --cluster nginx"),
            ("status --cluster", "status --cluster"),
            ("-n status --context=prod pulls --json", "pulls --cluster -n status --context=prod --json"),
            ("-n x await", "await -n x"),
            ("--help", "--help"),
            ("-n", "-n"),
        ] {
            assert_eq!(adapted(line).as_deref(), Some(meaning));
        }
        assert_eq!(adapted("uninstall --purge"), None);
    }
}
