//! A pull's steps as bars on one time axis. The bars are ASCII, so that they survive a paste into a ticket.

use nearpull_admin::{Phase, PullRecord, Span, Step, StepKind, Wait};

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

/// The parts of a wait in their order, with their seconds.
pub fn parts_of(wait: &Wait) -> [(&'static str, f64); 2] {
    let queued = wait.queue.as_ref().map_or(0.0, |queue| queue.seconds);
    [("kubelet", wait.seconds - queued), ("queue", queued)]
}

/// The axis starts with the wait before the pull, if there is one.
pub fn draw(pull: &PullRecord) -> String {
    let waited = pull.wait.as_ref().map_or(0.0, |wait| wait.seconds);
    let (total, mut rows, mut start) = (waited + pull.seconds, Vec::new(), 0.0);
    for (name, length) in pull.wait.iter().flat_map(parts_of).filter(|(_, length)| *length > 0.0) {
        let bar = bar(&[Span { phase: Phase::Waiting, start, end: start + length }], 0.0, total);
        rows.push([name.into(), String::new(), String::new(), seconds(length), bar, String::new()]);
        start += length;
    }
    rows.extend(pull.steps.iter().map(|step| row(step, pull, bar(&step.spans, waited, total))));
    let legend = Phase::ALL.map(|phase| {
        let spent =
            pull.time.get(&phase).unwrap_or(&0.0) + if phase == Phase::Waiting { waited } else { 0.0 };
        format!("{} {} {}", mark(phase), phase.as_str(), seconds(spent))
    });
    let axis = format!("0s{:>WIDTH$}", seconds(total));
    format!(
        "{}{}\n",
        Table::new(["STEP", "SIZE", "FROM", "TIME", &axis, "CONNECTIONS"], rows),
        legend.join("   ")
    )
}

fn row(step: &Step, pull: &PullRecord, bar: String) -> [String; 6] {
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
        bar,
        step.connections
            .zip(step.connections_limited_by.as_ref())
            .map(|(most, cause)| format!("{most}: {cause}"))
            .unwrap_or_default(),
    ]
}

/// Each cell shows the phase that took most of it. A step of any length gets at least one.
fn bar(spans: &[Span], offset: f64, total: f64) -> String {
    let scale = WIDTH as f64 / total.max(0.001);
    let cell = |index: usize| {
        let overlaps = spans.iter().map(|span| {
            let start = ((offset + span.start) * scale).min(WIDTH as f64 - 0.01);
            let end = ((offset + span.end) * scale).max(start + 0.001);
            (end.min(index as f64 + 1.0) - start.max(index as f64), span.phase)
        });
        let longest = overlaps.filter(|(overlap, _)| *overlap > 0.0).max_by(|a, b| a.0.total_cmp(&b.0));
        longest.map_or(' ', |(_, phase)| mark(phase))
    };
    format!("|{}|", String::from_iter((0..WIDTH).map(cell)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bar_of(spans: &[(Phase, f64, f64)], total: f64) -> String {
        let spans = Vec::from_iter(spans.iter().map(|&(phase, start, end)| Span { phase, start, end }));
        bar(&spans, 0.0, total).replace('|', "")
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
