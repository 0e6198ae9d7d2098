//! Generates `docs/configuration-keys.md` from `config/nearpull.toml` and its comments.

use std::mem;

use crate::{assert_current, entry, markdown};

const FILE: &str = include_str!("../../config/nearpull.toml");

const INTRODUCTION: &str = "\
# Configuration keys

<!-- Generated from nearpull.toml by: UPDATE_MANUAL=1 cargo test --test manual -->

These are the keys of [the configuration file](configuration.md). Each has its default, or an example where it has none.

";

#[test]
fn the_reference_is_current() {
    let (mut page, mut comment) = (INTRODUCTION.to_owned(), Vec::new());
    let mut lines =
        FILE.lines().skip_while(|line| !line.is_empty()).filter(|line| !line.is_empty()).peekable();
    let key = |line: &str| {
        let (name, value) = line.strip_prefix('#').filter(|it| !it.starts_with(' '))?.split_once(" = ")?;
        Some(format!("`{name}` (`{value}`)"))
    };
    while let Some(line) = lines.next() {
        if let Some(words) = line.strip_prefix("# ") {
            comment.push(words);
            continue;
        }
        let comment = mem::take(&mut comment).join(" ");
        if let Some(mut names) = key(line) {
            assert!(!comment.is_empty(), "{line} has no comment");
            // Keys that follow each other share a comment.
            while let Some(name) = lines.next_if(|next| key(next).is_some()).and_then(key) {
                names += &format!(", {name}");
            }
            page += &entry(&names, &comment);
        } else {
            page += &format!("\n## `{}`\n\n", line.trim_start_matches('#'));
            page.extend((!comment.is_empty()).then(|| markdown(&comment) + "\n\n"));
        }
    }
    assert_current("docs/configuration-keys.md", &page);
}
