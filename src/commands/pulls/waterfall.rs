//! A pull's steps as bars on one time axis. The bars are ASCII, so that they survive a paste into a ticket.

use nearpull_admin::{Phase, PullRecord, Step, StepKind};

use crate::commands::table::{Table, seconds, size};

const WIDTH: usize = 48;

fn mark(phase: Phase) -> char {
    match phase {
        Phase::Registry => '-',
        Phase::Waiting => '.',
        Phase::Download => '=',
        Phase::Unpacking => '#',
        Phase::Retries => 'x',
    }
}

pub fn draw(pull: &PullRecord) -> String {
    let axis = format!("0s{:>WIDTH$}", seconds(pull.seconds));
    let rows = pull.steps.iter().map(|step| row(step, pull));
    let legend = Phase::ALL.map(|phase| {
        format!("{} {} {}", mark(phase), phase.as_str(), seconds(*pull.time.get(&phase).unwrap_or(&0.0)))
    });
    format!(
        "{}{}\n",
        Table::new(["STEP", "SIZE", "FROM", "TIME", &axis, "CONNECTIONS"], rows),
        legend.join("   ")
    )
}

fn row(step: &Step, pull: &PullRecord) -> [String; 6] {
    let kind = match step.kind {
        StepKind::Tag => "tag",
        StepKind::Manifest => "manifest",
        StepKind::Config => "config",
        StepKind::Layer => "layer",
        StepKind::Unpack => "nearpull unpacks",
        StepKind::Runtime => "runtime finishes",
        StepKind::Other => "other",
    };
    let name = match (step.kind, &pull.tag, &step.digest) {
        (StepKind::Tag, Some(tag), _) => format!("{kind} {tag:.15}"),
        (_, _, Some(digest)) => format!("{kind} {:.12}", digest.hex()),
        _ => kind.into(),
    };
    let source = step.source.as_deref().unwrap_or_default();
    [
        name,
        if step.bytes == 0 { String::new() } else { size(step.bytes) },
        if step.prefetched { format!("{source}, prefetched") } else { source.into() },
        // An empty `sum` would be minus zero.
        seconds(step.spans.iter().fold(0.0, |sum, span| sum + span.end - span.start)),
        format!("|{}|", bar(step, pull.seconds)),
        step.connections
            .zip(step.connections_limited_by.as_ref())
            .map(|(most, cause)| format!("{most}: {cause}"))
            .unwrap_or_default(),
    ]
}

/// Each cell shows the phase that took most of it. A step of any length gets at least one.
fn bar(step: &Step, total: f64) -> String {
    let scale = WIDTH as f64 / total.max(0.001);
    let cell = |index: usize| {
        let overlaps = step.spans.iter().map(|span| {
            let start = (span.start * scale).min(WIDTH as f64 - 0.01);
            let end = (span.end * scale).max(start + 0.001);
            (end.min(index as f64 + 1.0) - start.max(index as f64), span.phase)
        });
        let longest = overlaps.filter(|(overlap, _)| *overlap > 0.0).max_by(|a, b| a.0.total_cmp(&b.0));
        longest.map_or(' ', |(_, phase)| mark(phase))
    };
    (0..WIDTH).map(cell).collect()
}

#[cfg(test)]
mod tests {
    use nearpull_admin::Span;

    use super::*;

    fn bar_of(spans: &[(Phase, f64, f64)], total: f64) -> String {
        let spans = spans.iter().map(|&(phase, start, end)| Span { phase, start, end }).collect();
        let kind = StepKind::Layer;
        bar(
            &Step {
                kind,
                digest: None,
                bytes: 0,
                source: None,
                prefetched: false,
                connections: None,
                connections_limited_by: None,
                spans,
            },
            total,
        )
    }

    #[test]
    fn a_bar_shows_each_phase_at_its_place() {
        let spans = [(Phase::Waiting, 2.0, 4.0), (Phase::Registry, 4.0, 5.0), (Phase::Download, 5.0, 9.0)];
        assert_eq!(bar_of(&spans, 48.0).trim_end(), "  ..-====");
    }

    #[test]
    fn a_step_that_took_no_time_is_still_drawn() {
        for (time, total) in [(0.0, 0.0), (0.0, 9.0), (9.0, 9.0)] {
            assert_eq!(bar_of(&[(Phase::Download, time, time)], total).trim(), "=");
        }
    }
}
