//! Holds the manual to the code: its links resolve, and its reference pages are current.
#![cfg(test)]

mod chart_values;
mod commands;
mod keys;
mod links;

use std::{env, fs, path::Path};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Checks that a generated page has this text. With `UPDATE_MANUAL` set, writes the page instead.
#[track_caller]
fn assert_current(page: &str, text: &str) {
    let file = root().join(page);
    if env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(&file, text).unwrap();
    }
    let is_current = fs::read_to_string(file).unwrap() == text;
    assert!(is_current, "{page} is out of date; run UPDATE_MANUAL=1 cargo test --test manual");
}

/// One entry of a reference. `description` may name pages, which become links.
fn entry(name: &str, description: &str) -> String {
    format!("- {name}: {}\n", markdown(description))
}

fn markdown(text: &str) -> String {
    let text = escape(text);
    let words = text.split(' ').map(|word| match word.split_once("docs/") {
        Some((before, path)) if let Some((name, after)) = path.split_once(".md") => {
            format!("{before}[{name}]({name}.md){after}")
        }
        _ => word.into(),
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Plain text as Markdown: outside code spans, `*` and `<` would be markup.
fn escape(text: &str) -> String {
    let parts = text.split('`').enumerate().map(|(index, part)| {
        if index % 2 == 0 { part.replace('*', "\\*").replace('<', "\\<") } else { part.to_owned() }
    });
    parts.collect::<Vec<_>>().join("`")
}
