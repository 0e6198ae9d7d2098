//! Links between pages, and mentions of pages in the code and the chart.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::root;

/// Every file in the project that can link to a page or name one.
fn files() -> Vec<PathBuf> {
    fn walk(path: PathBuf, found: &mut Vec<PathBuf>) {
        match fs::read_dir(&path) {
            Ok(entries) => entries.for_each(|entry| walk(entry.unwrap().path(), found)),
            Err(_) => found.push(path),
        }
    }
    let mut found = Vec::new();
    let pages = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "fuzz/README.md", "docs"];
    for name in pages.into_iter().chain(["benches", "config", "crates", "scripts", "src", "tests"]) {
        walk(root().join(name), &mut found);
    }
    found
}

fn is_page(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "md")
}

/// The lines of a page that are outside its code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    let mut in_code = false;
    page.lines().filter(move |line| {
        in_code ^= line.trim_start().starts_with("```");
        !in_code
    })
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect()
    };
    prose(page).filter(|line| line.starts_with('#')).map(anchor).collect()
}

/// The targets of a page's links within the project.
fn links(page: &str) -> impl Iterator<Item = &str> {
    let targets = prose(page).flat_map(|line| line.split("](").skip(1));
    targets.filter_map(|rest| Some(rest.split_once(')')?.0)).filter(|target| !target.contains("://"))
}

/// The paths such as `docs/peers.md` in any text.
fn mentions(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"/.-_#".contains(c));
    let paths = words.filter_map(|word| Some(word[word.find("docs/")?..].trim_end_matches('.')));
    paths.filter(|path| path.contains(".md"))
}

fn resolves(from: &Path, target: &str) -> bool {
    let (path, anchor) = target.split_once('#').map_or((target, None), |(path, it)| (path, Some(it)));
    let file = if path.is_empty() { from.to_owned() } else { from.with_file_name(path) };
    match anchor {
        None => file.exists(),
        Some(anchor) => {
            fs::read_to_string(file).is_ok_and(|page| anchors(&page).iter().any(|it| it == anchor))
        }
    }
}

#[test]
fn every_link_and_every_mention_of_a_page_resolves() {
    let readme = root().join("README.md");
    let (mut checked, mut broken) = (0, Vec::new());
    for file in files() {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        let linked = links(&text).filter(|_| is_page(&file)).map(|target| (&file, target));
        for (from, target) in linked.chain(mentions(&text).map(|target| (&readme, target))) {
            checked += 1;
            if !resolves(from, target) {
                broken.push(format!("{}: {target}", file.display()));
            }
        }
    }
    assert!(checked > 100, "only {checked} links were found");
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    let linked: Vec<_> = links(&readme).map(|target| root().join(target)).collect();
    for page in files().iter().filter(|file| file.starts_with(root().join("docs")) && is_page(file)) {
        assert!(linked.contains(page), "{}", page.display());
    }
}

#[test]
fn a_missing_page_or_heading_does_not_resolve() {
    let readme = root().join("README.md");
    assert!(resolves(&readme, "#manual") && resolves(&readme, "CONTRIBUTING.md#conventions"));
    assert!(!resolves(&readme, "#absent") && !resolves(&readme, "absent.md"));
    assert_eq!(anchors("## From 0.1.0\n```sh\n# a comment\n```\n# It's `on`?"), ["from-010", "its-on"]);
}
