//! Generates `docs/commands.md` from the definition of the command line, which `--help` prints too.

use clap::{Arg, Command};

use crate::{assert_current, entry, escape};

const INTRODUCTION: &str = "\
# Commands

<!-- Generated from the help texts by: UPDATE_MANUAL=1 cargo test --test manual -->

`nearpull COMMAND --help` prints the same text, with examples. Several commands take these flags:

";

/// The visible commands that do something, below any that only group others.
fn commands(parent: &Command) -> Vec<&Command> {
    let visible = parent.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    visible.flat_map(|it| if it.has_subcommands() { commands(it) } else { vec![it] }).collect()
}

fn name(argument: &Arg) -> String {
    let short = argument.get_short().map(|short| format!("`-{short}`, "));
    format!("{}`{argument}`", short.unwrap_or_default())
}

fn description(argument: &Arg) -> String {
    let help = argument.get_long_help().or(argument.get_help()).map(ToString::to_string);
    let mut text = help.unwrap_or_default().replace("\n\n", ". ");
    if argument.get_action().takes_values() {
        let choices: Vec<_> =
            argument.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        text.extend((!choices.is_empty()).then(|| format!(" [one of: {}]", choices.join(", "))));
        text.extend(argument.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())));
    }
    text.extend(argument.get_env().map(|variable| format!(" [env: {}]", variable.display())));
    text.trim().into()
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help")
}

fn describe(argument: &Arg) -> String {
    entry(&name(argument), &description(argument))
}

fn section(command: &Command, common: &[String]) -> String {
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    let about = escape(&about).replacen("\n\n", ". ", 1);
    let mut text = format!("\n## {}\n\n{}.", command.get_bin_name().unwrap(), about.trim_end_matches('.'));

    let (shared, own): (Vec<_>, Vec<_>) = arguments(command).partition(|it| common.contains(&describe(it)));
    let shared = Vec::from_iter(shared.iter().filter_map(|it| Some(format!("`--{}`", it.get_long()?))));
    text.extend((!shared.is_empty()).then(|| format!(" It takes {}.", shared.join(", "))));
    text += if own.is_empty() { "\n" } else { "\n\n" };
    text.extend(own.into_iter().map(describe));
    text
}

#[test]
fn the_reference_is_current() {
    let mut program = nearpull::command_line();
    program.build();
    let commands = commands(&program);

    let flags = commands.iter().flat_map(|it| arguments(it)).filter(|it| !it.is_positional());
    let flags = Vec::from_iter(flags.map(describe));
    let mut common = Vec::new();
    for flag in flags.iter().filter(|flag| flags.iter().filter(|other| other == flag).count() >= 3) {
        common.extend((!common.contains(flag)).then(|| flag.clone()));
    }

    let mut page = INTRODUCTION.to_owned() + &common.concat();
    page.extend(commands.into_iter().map(|command| section(command, &common)));
    assert_current("docs/commands.md", &page);
}
