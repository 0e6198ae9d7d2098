//! nearpull's lines in a `hosts.toml`: a block between two comments, which can be taken out again exactly.
//!
//! The file is edited as text. A TOML editor would keep its comments, but not its line ends.

use std::net::SocketAddr;

use encoding_rs::UTF_8;
use toml_edit::{Item, Table};

use crate::host::parse_toml;

const BEGIN: &str = "# BEGIN nearpull";
const END: &str = "# END nearpull";
const OUR_TABLE: &str = "# nearpull";

/// How much nearpull created, and so how much an uninstall removes with the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    Block,
    File,
    Directory,
    /// A directory that repeats the settings of another, which it hides.
    Copy,
}

impl Extent {
    const ALL: [Self; 4] = [Self::Block, Self::File, Self::Directory, Self::Copy];

    /// Files on nodes hold these words, and are recognized by them.
    fn note(self) -> &'static str {
        match self {
            Self::Block => ": uninstall removes this block",
            Self::File => ": uninstall removes this file, unless you add to it",
            Self::Directory => ": uninstall removes this folder, unless you add to it",
            Self::Copy => ": a generated copy, edits are lost; delete both marks to make it yours",
        }
    }
}

/// nearpull's table. Every containerd from 1.6 on knows these two capabilities, and rejects ones it does not know.
///
/// A `ca` file that is missing fails every pull. So the file names itself, and holds the certificate under a key that
/// containerd passes over: wherever the entry goes, the certificate goes with it.
pub(super) fn entry(address: SocketAddr, certificate: &str) -> String {
    let keys = "capabilities = [\"pull\", \"resolve\"]\n  ca = \"hosts.toml\"";
    format!(
        "[host.\"https://{address}\"] {OUR_TABLE}\n  {keys}\n  nearpull_certificate = '''\n{certificate}\n'''\n"
    )
}

pub(super) fn mark(lines: &str, extent: Extent) -> String {
    format!("{BEGIN}{}\n{}\n{END}\n", extent.note(), lines.trim_end())
}

/// Puts `lines` after the file's top-level keys and before its first table, since hosts are tried in file order.
pub(super) fn insert(text: &str, lines: &str) -> Result<String, String> {
    let body = UTF_8.decode_with_bom_removal(text.as_bytes()).0;
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let lines = lines.replace("\r\n", "\n").replace('\n', newline);
    let result = match first_table(parse_toml(&body)?.as_table()) {
        Some(header) => {
            let (before, after) = text.split_at(text.len() - body.len() + start_of_paragraph(&body, header));
            [before, &lines, after].concat()
        }
        None if body.is_empty() || body.ends_with('\n') => [text, &lines].concat(),
        // The file still ends without a line end, which tells `strip` that the one before the block is ours.
        None => [text, newline, lines.trim_end()].concat(),
    };
    parse_toml(&result)?;
    Ok(result)
}

fn first_table(table: &Table) -> Option<usize> {
    let start = |child: &Table| {
        let own = child.span().filter(|_| !child.is_implicit() && !child.is_dotted());
        own.map(|span| span.start).into_iter().chain(first_table(child)).min()
    };
    let starts = table.iter().filter_map(|(_, item)| match item {
        Item::Table(child) => start(child),
        Item::ArrayOfTables(children) => children.iter().filter_map(start).min(),
        _ => None,
    });
    starts.min()
}

/// Where the line at `offset` starts, with the comments directly above it, unless those head the file.
fn start_of_paragraph(text: &str, offset: usize) -> usize {
    let line = text[..offset].rfind('\n').map_or(0, |end| end + 1);
    let above = text[..line].split_inclusive('\n').rev();
    let comments: usize = above.take_while(|line| line.trim_start().starts_with('#')).map(str::len).sum();
    if comments == line { line } else { line - comments }
}

/// The file without nearpull's block, and the block's extent if it had one. Tables that others put inside stay.
pub(super) fn strip(text: &str) -> Result<(String, Option<Extent>), String> {
    let body = UTF_8.decode_with_bom_removal(text.as_bytes()).0;
    let mut kept = String::from(&text[..text.len() - body.len()]);
    let (mut open, mut found, mut ours) = (None, None, false);
    for line in body.split_inclusive('\n') {
        let trimmed = line.trim();
        if let Some(note) = trimmed.strip_prefix(BEGIN) {
            open = Extent::ALL.into_iter().find(|extent| extent.note() == note).or(Some(Extent::Block));
            (found, ours) = (open, true);
        } else if trimmed == END {
            open.take().ok_or(format!("it has {END:?} but no {BEGIN:?}"))?;
            ours = false;
            if !line.ends_with('\n') {
                let start = kept.strip_suffix("\r\n").or(kept.strip_suffix('\n'));
                kept.truncate(start.map_or(kept.len(), str::len));
            }
        } else {
            if trimmed.starts_with('[') && open.is_some_and(|extent| extent != Extent::Copy) {
                ours = trimmed.ends_with(OUR_TABLE);
            }
            if !ours {
                kept.push_str(line);
            }
        }
    }
    match open {
        Some(_) => Err(format!("it has {BEGIN:?} but no {END:?}")),
        None => Ok((kept, found)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::subsequence, test_runner::RngSeed};

    use super::*;

    const URL: &str = "https://127.0.0.1:7439";

    fn ours() -> String {
        entry(([127, 0, 0, 1], 7439).into(), "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----")
    }

    fn hosts_file() -> impl Strategy<Value = String> {
        let parts = vec![
            "# Héllo [host]\n",
            "server = \"https://registry.example\"\n",
            "client = [\n[\"a.cert\", \"a.key\"],\n]\n",
            "\n",
            "[header]\nx = \"y\"\n",
            "[host]\n",
            "  # the site's mirror\n",
            "  [host.'https://b.example']  \n  skip_verify = true\n",
            "[host.\"https://a.example\".header]\nx = [\"1\"]\n",
            "# the end\n",
        ];
        (subsequence(parts, 0..=10), any::<[bool; 3]>()).prop_map(|(parts, [bom, crlf, unterminated])| {
            let text = parts.concat();
            let text = if unterminated { text.trim_end() } else { &text };
            let text = if crlf { text.replace('\n', "\r\n") } else { text.into() };
            if bom { format!("\u{feff}{text}") } else { text }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn the_block_comes_first_changes_no_other_setting_and_comes_out_exactly(text in hosts_file()) {
            let installed = insert(&text, &mark(&ours(), Extent::Block)).unwrap();

            let after = parse_toml(&installed).unwrap();
            let hosts = after["host"].as_table().unwrap();
            prop_assert_eq!(hosts.iter().next().unwrap().0, URL);
            prop_assert_eq!(hosts[URL].as_table().unwrap().len(), 3);
            prop_assert_eq!(strip(&installed).unwrap(), (text, Some(Extent::Block)));
        }
    }

    #[test]
    fn a_comment_stays_with_its_table() {
        let installed = insert("server = 'a'\n# about b\n[host.b]\n", "[host.ours]\n").unwrap();
        assert_eq!(installed, "server = 'a'\n[host.ours]\n# about b\n[host.b]\n");
    }

    #[test]
    fn a_table_that_someone_put_inside_the_block_is_kept() {
        let theirs = "[host.theirs]\n  skip_verify = true\n";
        for lines in [theirs.to_owned() + &ours(), ours() + theirs] {
            assert_eq!(strip(&mark(&lines, Extent::Block)).unwrap().0, theirs);
        }
    }

    #[test]
    fn half_a_block_is_an_error() {
        assert!(strip("# BEGIN nearpull\n[host.a]\n").unwrap_err().contains("no \"# END"));
        assert!(strip("[host.a]\n# END nearpull\n").unwrap_err().contains("no \"# BEGIN"));
    }
}
