//! Folding together the findings that several nodes share.

use std::collections::HashMap;

use nearpull_admin::{
    Finding, Level,
    inspect::{Attention, Reason},
};

use super::SharedFinding;

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

#[derive(Default)]
pub struct Findings {
    all: Vec<SharedFinding>,
    index: HashMap<(Level, String), usize>,
}

impl Findings {
    /// Adds a finding about the cluster as a whole.
    pub fn add_general(&mut self, finding: Finding) {
        self.all.push(SharedFinding { finding, nodes: Vec::new(), figures_differ: false });
    }

    pub fn add(&mut self, node: &str, finding: Finding) {
        let Finding { check, level, message, fix } = &finding;
        let key =
            (*level, without_figures(&format!("{check} {message} {}", fix.as_deref().unwrap_or_default())));
        let Some(shared) = self.index.get(&key).and_then(|index| self.all.get_mut(*index)) else {
            self.index.insert(key, self.all.len());
            return self.all.push(SharedFinding { finding, nodes: vec![node.into()], figures_differ: false });
        };
        shared.figures_differ |= shared.finding != finding;
        shared.nodes.push(node.into());
        // The node that is first by name stays in front, and its wording is the one that is shown.
        if shared.nodes.first().is_some_and(|first| node < first.as_str()) {
            let last = shared.nodes.len() - 1;
            shared.nodes.swap(0, last);
            shared.finding = finding;
        }
    }

    /// Adds what is known of a node that has not given findings of its own.
    pub fn add_attention(&mut self, node: &str, Attention { reason, detail }: Attention) {
        let (level, fix) = match reason {
            Reason::NoPod => {
                (Level::Warn, "if it should have one, check the chart's nodeSelector, and describe the pod")
            }
            Reason::NoAnswer => {
                (Level::Warn, "allow a longer --timeout, or check the node and its peer port")
            }
            Reason::AnotherVersion => (Level::Warn, "let the DaemonSet's rollout finish"),
            Reason::Bypassed => {
                (Level::Warn, "remove the label nearpull/bypass, or the ConfigMap nearpull-bypass")
            }
            Reason::NotInPath => (Level::Fail, "read the node's NearpullReady condition"),
            _ => (Level::Warn, "if it lasts, read the log of the node's pod"),
        };
        let message = format!("{}: {detail}", reason.as_str());
        self.add(node, Finding { check: "node".into(), level, message, fix: Some(fix.into()) });
    }

    /// The worst come last, where a terminal leaves them in sight.
    pub fn finish(mut self) -> Vec<SharedFinding> {
        for shared in &mut self.all {
            shared.nodes.sort_unstable();
            shared.nodes.dedup();
        }
        self.all
            .sort_by(|a, b| (a.finding.level, &a.finding.check).cmp(&(b.finding.level, &b.finding.check)));
        self.all
    }
}

/// Leaves out counts, sizes and ages, which differ on every node. Versions, addresses and statuses stay.
fn without_figures(text: &str) -> String {
    let (mut words, mut previous) = (Vec::new(), "");
    let mut follows_figure = false;
    for word in text.split([' ', ',', ';']).filter(|word| !word.is_empty()) {
        let number = word.trim_end_matches(['s', 'm', 'h', 'd', '%']);
        let is_status = previous == "answered";
        let is_figure =
            !is_status && number.starts_with(|c: char| c.is_ascii_digit()) && number.parse::<f64>().is_ok();
        match word {
            _ if is_figure => words.push("#"),
            _ if follows_figure && SIZE_UNITS.contains(&word) => {}
            // "1 peer" and "2 peers" are the same.
            _ => words.push(word.trim_end_matches('s')),
        }
        (previous, follows_figure) = (word, is_figure);
    }
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold(messages: &[(&str, &str)]) -> Vec<(String, String, bool)> {
        let mut findings = Findings::default();
        for (node, message) in messages {
            findings.add(
                node,
                Finding { check: "c".into(), level: Level::Ok, message: (*message).into(), fix: None },
            );
        }
        findings
            .finish()
            .into_iter()
            .map(|it| (it.nodes.join(" "), it.finding.message, it.figures_differ))
            .collect()
    }

    #[test]
    fn findings_that_differ_only_in_figures_are_one() {
        let folded = fold(&[
            ("c", "512 B of 20.0 GiB used by 1 image, 5s ago"),
            ("a", "1.2 GiB of 20.0 GiB used by 7 images, 3h ago"),
            ("b", "3.0 MiB of 1.0 TiB used by 2 images, 2d ago"),
        ]);
        assert_eq!(folded, [("a b c".into(), "1.2 GiB of 20.0 GiB used by 7 images, 3h ago".into(), true)]);
    }

    #[test]
    fn versions_addresses_and_statuses_keep_findings_apart() {
        for pair in
            [["0.1.0 runs", "0.2.0 runs"], ["192.0.2.1 is", "192.0.2.2 is"], ["answered 429", "answered 503"]]
        {
            assert_eq!(fold(&[("a", pair[0]), ("b", pair[1])]).len(), 2, "{pair:?}");
        }
    }
}
