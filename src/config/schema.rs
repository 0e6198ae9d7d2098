//! Generates the part of the chart's `values.schema.json` that describes `config`, and checks that it is current.
//!
//! The keys are found by giving the configuration reader wrong input and reading its complaints. So the schema cannot
//! differ from what the program accepts, and a new key needs no second declaration.

use std::{env, fs, path::Path};

use serde_json::{Map, Value, json};

use super::Config;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/helm/nearpull/values.schema.json");
const START: &str = "\n    \"config\": ";
const END: &str = ",\n    \"credentials\": ";
/// It resembles no real key.
const UNKNOWN_KEY: &str = "zzz";
/// It is valid both as a registry's name and as a header's.
const CHOSEN_KEY: &str = "example";

/// What the reader says about `key = 1` in the table that the lines of `headers` open.
fn complaints(headers: &str, key: &str) -> String {
    let parsed = Config::parse(Path::new(""), &format!("{headers}{key} = 1"), &|_| None);
    parsed.err().map(|errors| errors.to_string()).unwrap_or_default()
}

fn of_table(headers: &str, prefix: &str) -> Value {
    let complaints = complaints(headers, UNKNOWN_KEY);
    let Some(keys) = complaints.lines().find_map(|line| Some(line.split_once("this table takes ")?.1)) else {
        // The user chooses the keys.
        return json!({"type": "object", "additionalProperties": of_key(headers, prefix, CHOSEN_KEY)});
    };
    let mut keys: Vec<&str> = keys.split(", ").collect();
    keys.sort_unstable();
    let properties: Map<_, _> =
        keys.into_iter().map(|key| (key.into(), of_key(headers, prefix, key))).collect();
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

fn of_key(headers: &str, prefix: &str, key: &str) -> Value {
    let (complaints, name) = (complaints(headers, key), format!("{prefix}{key}"));
    if complaints.contains("this must be a list of tables") {
        json!({"type": "array", "items": of_table(&format!("{headers}[[{name}]]\n"), &format!("{name}."))})
    } else if complaints.contains("this must be a table") {
        of_table(&format!("{headers}[{name}]\n"), &format!("{name}."))
    } else {
        json!({})
    }
}

#[test]
fn the_charts_schema_lists_exactly_the_keys_that_the_program_reads() {
    let schema = of_table("", "");
    assert_eq!(schema["properties"]["cache"]["properties"]["min_free"], json!({}));
    let mirror = &schema["properties"]["registry"]["additionalProperties"]["properties"]["mirror"]["items"];
    assert_eq!(mirror["additionalProperties"], false);

    let current = fs::read_to_string(FILE).unwrap();
    let (before, rest) = current.split_once(START).unwrap();
    let (written, after) = rest.split_once(END).unwrap();
    if serde_json::from_str::<Value>(written).unwrap() != schema {
        assert!(
            env::var_os("UPDATE_SCHEMA").is_some(),
            "{FILE} is out of date; run this test with UPDATE_SCHEMA=1"
        );
        let generated = serde_json::to_string_pretty(&schema).unwrap().replace('\n', "\n    ");
        fs::write(FILE, [before, START, &generated, END, after].concat()).unwrap();
    }
}
