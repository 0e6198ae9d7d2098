use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use nearpull_store::Amount;

use super::*;

const ANNOTATED: &str = include_str!("../../config/nearpull.toml");
const MANUAL: &str = include_str!("../../docs/configuration.md");

fn parse_with(text: &str, variables: &[(&str, &str)]) -> Result<Config, ConfigErrors> {
    let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    Config::parse(Path::new("/etc/n.toml"), text, &variable)
}

#[track_caller]
fn parse(text: &str) -> Config {
    parse_with(text, &[]).unwrap_or_else(|errors| panic!("{errors}"))
}

#[track_caller]
fn errors(text: &str) -> Vec<String> {
    parse_with(text, &[]).unwrap_err().each().map(|line| line.replace("/etc/n.toml:", "")).collect()
}

/// All that a configuration means, in a form that can be compared.
fn meaning(config: &Config) -> String {
    format!("{config:?}")
}

#[test]
fn a_bandwidth_is_in_bytes_a_second() {
    for text in ["50MiB", "50Mi", "50 MiB/s", "52428800"] {
        let rate = parse(&format!("limits.bandwidth = {text:?}")).proxy.policy.bandwidth;
        assert_eq!(rate.map(|it| it.get()), Some(50 << 20), "{text}");
    }
    for (text, cause) in [
        ("100Mbit", "bits"),
        ("100Mb/s", "bits"),
        ("1Gbps", "bits"),
        ("50", "under"),
        ("0", "under"),
        ("5%", "not a rate"),
    ] {
        assert!(errors(&format!("limits.bandwidth = {text:?}"))[0].contains(cause), "{text}");
    }
}

#[test]
fn every_mistake_is_reported_at_once_with_file_line_and_key() {
    let text = "watchdog = 10\n[cache]\nmax_size = 'lots'\nmin_fre = '1GiB'\n\n[pods]\nlisten = '198.51.100.1'\n\
                allowed_sources = [\n'10.0.0.0/8',\n'ten']\n[log]\nlevel = 'info'";
    let all = parse_with(text, &[("NEARPULL_LOG_FORMAT", "xml")]).unwrap_err().to_string();
    let expected = [
        "the configuration has 6 errors:",
        "  /etc/n.toml:1: watchdog: \"10\" is not a duration",
        "  /etc/n.toml:3: cache.max_size: \"lots\" is not a size",
        "  /etc/n.toml:4: cache.min_fre: unknown key; did you mean min_free?",
        "  /etc/n.toml:6: pods.registries: list the registries",
        "  /etc/n.toml:10: pods.allowed_sources: \"ten\" is not a network",
        "  NEARPULL_LOG_FORMAT: \"xml\" is not a log format",
    ];
    assert_eq!(all.lines().count(), expected.len(), "{all}");
    assert!(all.lines().zip(expected).all(|(line, start)| line.starts_with(start)), "{all}");
}

#[test]
fn a_file_that_is_not_toml_gets_its_first_syntax_error() {
    for (text, start) in [
        ("[cache]\r\nmax_size = 20GiB\r\nmin_free = 1GiB", "2: string values must be quoted"),
        ("[log]\nlevel = 'info'\nlevel = 'warn'", "3: duplicate key"),
    ] {
        let found = errors(text);
        assert!(matches!(&found[..], [only] if only.starts_with(start)), "{found:?}");
    }
}

#[test]
fn a_wrong_key_is_shown_the_way() {
    for (text, mistake) in [
        ("[cache]\nmaxSize = '1GiB'", "2: cache.maxSize: unknown key; did you mean max_size?"),
        ("[Cache]", "1: Cache: unknown key; did you mean cache?"),
        ("[registries.'quay.io']", "1: registries: unknown key; did you mean registry?"),
        ("[[upstream.mirrors]]", "1: upstream.mirrors: unknown key; did you mean mirror?"),
        ("max_size = '1GiB'", "1: max_size: unknown key; it belongs under [cache]"),
        ("[log]\nwatchdog = '1m'", "2: log.watchdog: unknown key; it belongs above the first table"),
        ("[log]\nzzz = 1", "2: log.zzz: unknown key; this table takes level, format"),
        (
            "[registry.quay.io]",
            "1: registry.quay.io: unknown table; a name with dots needs quotes, as in [registry.\"docker.io\"]",
        ),
    ] {
        assert_eq!(errors(text), [mistake]);
    }
}

#[test]
fn a_secret_in_a_broken_line_is_not_repeated() {
    for line in ["headers = { a = hunter2 }", "headers.a = \"hunter2", "url = 'https://me:hunter2@a.example'"]
    {
        let found = errors(&format!("[registry.'a.example']\n{line}\n")).join("\n");
        assert!(found.starts_with("2: ") && !found.contains("hunter2"), "{found}");
    }
}

#[test]
fn an_invisible_character_that_toml_forbids_is_named() {
    for (line, character) in
        [("\u{a0}a = 1", "00A0"), ("a =\u{a0}1", "00A0"), ("a = 1\rb = 2", "000D"), ("\u{feff}a = 1", "FEFF")]
    {
        let found = errors(&format!("[cache]\n{line}\n")).join("\n");
        assert!(
            found.starts_with("2: ") && found.ends_with(&format!("an invisible U+{character}")),
            "{found}"
        );
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let plain = "# Größe\n[cache]\nmax_size = \"20GiB\"\n[registry.\"docker.io\"]\nstale_after = \"5m\"\n";
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(bytes).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
        plain.replace('\n', " \t# why\n\n ").into(),
        plain.replace("20GiB", " 20 Gi ").replace("5m", "5 Min").into(),
        plain.replace("docker.io", "HTTPS://Index.Docker.io/v1/").replace("5m", "5M").into(),
        plain.chars().map(|latin1| latin1 as u8).collect(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        std::fs::write(&file, &bytes).unwrap();
        assert_eq!(meaning(&parse(&source::read_file(file.path()).unwrap())), meaning(&parse(plain)));
    }
    let config = parse(plain);
    assert_eq!(config.upstream.of(&Registry::docker_hub()).tuning.stale_after, Duration::from_secs(300));
    assert_eq!(
        errors("cache.dir = '/gr\u{fffd}\u{fffd}e'"),
        ["1: cache.dir: this is not UTF-8; save the file as that"]
    );
}

#[test]
fn a_size_with_its_unit_forgotten_is_not_taken_for_bytes() {
    for size in ["20", "0.2", "'500'"] {
        assert!(errors(&format!("cache.max_size = {size}"))[0].contains("needs a unit"), "{size}");
    }
    let proxy = parse("cache = { max_size = 21474836480, min_free = 0 }").proxy;
    assert_eq!((proxy.max_size, proxy.min_free), (Amount::Bytes(20 << 30), Amount::Bytes(0)));
    assert_eq!(parse("cache.max_size = '12.5 %'").proxy.max_size, Amount::Percent(12.5));
}

#[test]
fn localhost_is_both_loopbacks_and_no_address_is_a_mistake() {
    let both = parse("").listen;
    for listen in ["'localhost:7439'", "['http://LOCALHOST:7439/']", "['127.0.0.1:7439', 'localhost:7439']"] {
        assert_eq!(parse(&format!("listen = {listen}")).listen, both, "{listen}");
    }
    assert_eq!(parse_with("", &[("NEARPULL_LISTEN", "127.0.0.1:7439, [::1]:7439,")]).unwrap().listen, both);
    assert_eq!(errors("listen = []"), ["1: listen: give at least one address, or leave the key out"]);
    for wrong in ["':7439'", "7439", "'localhost.example:7439'"] {
        assert!(
            matches!(&errors(&format!("listen = {wrong}"))[..], [only] if only.contains("127.0.0.1:7439"))
        );
    }
}

#[test]
fn a_variable_beats_the_file() {
    let config = parse_with("cache.max_size = '1GiB'", &[("NEARPULL_CACHE_MAX_SIZE", " 5% ")]).unwrap();
    assert_eq!(config.proxy.max_size, Amount::Percent(5.0));
}

#[test]
fn a_path_starts_at_the_files_directory_or_at_home() {
    let config =
        parse_with("credentials.docker_configs = ['a', '~/b', '/c']", &[("HOME", "/home/me")]).unwrap();
    assert_eq!(config.upstream.credentials.docker_configs, ["/etc/a", "/home/me/b", "/c"].map(PathBuf::from));
}

/// A header or a setting of the annotated file, uncommented.
struct Line {
    text: &'static str,
    /// The file gives it as the default.
    is_default: bool,
}

fn annotated() -> Vec<Line> {
    let says_example =
        |comment: &str| ["by default", "examples", "for root"].iter().any(|it| comment.contains(it));
    let (mut lines, mut comment, mut in_examples, mut is_fresh) = (Vec::new(), String::new(), false, true);
    for line in ANNOTATED.lines() {
        if line.is_empty() || line == "#" || line.starts_with("# ") {
            comment = if is_fresh { line.to_lowercase() } else { comment + &line.to_lowercase() };
            is_fresh = line.is_empty();
            continue;
        }
        let text = line.trim_start_matches('#');
        is_fresh = true;
        let is_default = match text.split_once(" = ") {
            None => {
                in_examples = says_example(&std::mem::take(&mut comment)) || text.starts_with("[[");
                false
            }
            // Among a table's examples, numbers and switches are still the defaults.
            Some((_, value)) => !(says_example(&comment) || in_examples && value.contains('"')),
        };
        lines.push(Line { text, is_default });
    }
    lines
}

#[test]
fn the_annotated_file_parses_and_its_defaults_are_the_codes() {
    assert_eq!(meaning(&parse(ANNOTATED)), meaning(&parse("")));
    let lines = annotated();
    let with = |extra: Option<usize>| {
        let kept = lines.iter().enumerate().filter(|(index, line)| !line.is_default || extra == Some(*index));
        meaning(&parse(&kept.map(|(_, line)| line.text).collect::<Vec<_>>().join("\n")))
    };
    let defaults: Vec<_> = lines.iter().enumerate().filter(|(_, line)| line.is_default).collect();
    assert!(defaults.len() > 30);
    for (index, line) in defaults {
        assert!(with(Some(index)) == with(None), "{} is not the default", line.text);
    }
    parse(&lines.iter().map(|line| line.text).collect::<Vec<_>>().join("\n"));
}

/// The keys that a table takes, as the mistake for a key like no other lists them.
fn keys_under(header: &str) -> BTreeSet<String> {
    let found = errors(&format!("{header}\nzzz = 1"));
    let keys = found.iter().find_map(|mistake| Some(mistake.split_once("this table takes ")?.1));
    keys.unwrap().split(", ").map(String::from).collect()
}

#[test]
fn the_annotated_file_shows_every_key() {
    let lines: Vec<&str> = annotated().iter().map(|line| line.text).collect();
    let headers = lines.iter().copied().filter(|line| line.starts_with('['));
    for header in [""].into_iter().chain(headers.clone()) {
        let start = lines.iter().position(|line| *line == header).map_or(0, |index| index + 1);
        let own = lines[start..].iter().take_while(|line| !line.starts_with('[')).count();
        // A registry and a mirror share keys with [upstream] and with each other.
        let shown = if header.contains("registry.") { &lines[..] } else { &lines[start..start + own] };
        for key in keys_under(header) {
            let is_table =
                headers.clone().any(|header| header.split(['[', '.', ']']).any(|part| part == key));
            assert!(
                is_table || shown.iter().any(|line| line.starts_with(&format!("{key} = "))),
                "{header} {key}"
            );
        }
    }
}

#[test]
fn the_manual_names_every_table_and_variable_and_its_examples_parse() {
    let asked = RefCell::new(BTreeSet::from(["NEARPULL_CONFIG".to_owned()]));
    let record = |name: &str| {
        asked.borrow_mut().extend(name.starts_with("NEARPULL_").then(|| name.to_owned()));
        None
    };
    Config::parse(Path::new(""), "", &record).unwrap();
    let first_cells = || MANUAL.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0));
    let variables = first_cells().filter(|cell| cell.starts_with("NEARPULL_")).map(String::from).collect();
    assert_eq!(asked.into_inner(), variables);

    let examples: Vec<_> =
        MANUAL.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    examples.into_iter().for_each(|example| drop(parse(example)));
}
