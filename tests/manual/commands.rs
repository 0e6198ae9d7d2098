//! Generates `docs/commands.md` from the definition of the command line, which `--help` prints too.

use clap::{Arg, Command};

use crate::{assert_current, escape, row};

const INTRODUCTION: &str = "\
# Commands

<!-- Generated from the help texts by: UPDATE_MANUAL=1 cargo test --test manual -->

`nearpull COMMAND --help` prints the same text. The [glossary](glossary.md) defines its terms.

| Command | What it does |
|---|---|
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
    let mut text = escape(&help.unwrap_or_default()).replace("\n\n", ". ");
    if argument.get_action().takes_values() {
        let choices: Vec<_> =
            argument.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        text.extend((!choices.is_empty()).then(|| format!(" [one of: {}]", choices.join(", "))));
        text.extend(argument.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())));
    }
    text.extend(argument.get_env().map(|variable| format!(" [env: {}]", variable.display())));
    text.trim().into()
}

fn section(command: &Command) -> String {
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    let about = escape(&about).replacen("\n\n", ". ", 1);
    let mut text = format!("\n## {}\n\n{}.\n", command.get_bin_name().unwrap(), about.trim_end_matches('.'));

    text += "\n| Argument | Description |\n|---|---|\n";
    for argument in command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help") {
        text += &row(&[&name(argument), &description(argument)]);
    }
    if let Some(examples) = command.get_after_help().map(ToString::to_string) {
        let lines: Vec<_> = examples.lines().skip(1).map(str::trim).collect();
        text += &format!("\n```sh\n{}\n```\n", lines.join("\n"));
    }
    text
}

#[test]
fn the_reference_is_current() {
    let mut program = nearpull::command_line();
    program.build();
    let commands = commands(&program);

    let mut page = INTRODUCTION.to_owned();
    for command in &commands {
        let name = command.get_bin_name().unwrap();
        let link = format!("[`{name}`](#{})", name.replace(' ', "-"));
        page += &row(&[&link, &escape(&command.get_about().unwrap().to_string())]);
    }
    page.extend(commands.into_iter().map(section));
    assert_current("docs/commands.md", &page);
}
