//! Generates `docs/chart-values.md` from the chart's `values.yaml` and its comments.

use std::mem;

use crate::{assert_current, entry, markdown};

const VALUES: &str = include_str!("../../config/helm/nearpull/values.yaml");

const INTRODUCTION: &str = "\
# Chart values

<!-- Generated from values.yaml by: UPDATE_MANUAL=1 cargo test --test manual -->

These are the values of [the chart](../config/helm/nearpull/values.yaml), with their defaults.
";

struct Value {
    path: Vec<&'static str>,
    /// It is empty for a key that only groups others.
    default: String,
    comment: String,
}

/// Reads the lines itself, since a YAML parser drops comments.
fn values() -> Vec<Value> {
    let (mut values, mut path, mut comment) = (Vec::<Value>::new(), Vec::new(), Vec::new());
    for line in VALUES.lines() {
        let text = line.trim_start();
        if text.is_empty() {
            comment.clear();
        } else if let Some(words) = text.strip_prefix('#') {
            comment.push(words.trim());
        } else if let Some(item) = text.strip_prefix("- ") {
            let list = &mut values.last_mut().unwrap().default;
            *list = list.strip_suffix(']').map_or(format!("[{item}]"), |start| format!("{start}, {item}]"));
        } else {
            let (key, default) = text.split_once(':').unwrap();
            path.truncate((line.len() - text.len()) / 2);
            path.push(key);
            let comment = mem::take(&mut comment).join(" ");
            values.push(Value { path: path.clone(), default: default.trim().into(), comment });
        }
    }
    values
}

fn section(title: &str, introduction: &str, values: &[&Value]) -> String {
    let mut text = format!("\n## {title}\n\n{}\n\n", markdown(introduction));
    for value in values {
        let default =
            if value.default.is_empty() { String::new() } else { format!(" (`{}`)", value.default) };
        text += &entry(&format!("`{}`{default}", value.path.join(".")), &value.comment);
    }
    text
}

#[test]
fn every_value_has_a_comment() {
    let bare = values().into_iter().filter(|value| value.comment.is_empty());
    assert_eq!(bare.map(|value| value.path.join(".")).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_reference_is_current() {
    let values = values();
    let top_level = values.iter().filter(|value| value.path.len() == 1);
    let (groups, general): (Vec<_>, Vec<_>) = top_level.partition(|value| value.default.is_empty());

    let mut page =
        INTRODUCTION.to_owned() + &section("General", "These values belong to no group.", &general);
    for group in groups {
        let is_member = |value: &&Value| value.path.len() > 1 && value.path[0] == group.path[0];
        page += &section(group.path[0], &group.comment, &values.iter().filter(is_member).collect::<Vec<_>>());
    }
    assert_current("docs/chart-values.md", &page);
}
