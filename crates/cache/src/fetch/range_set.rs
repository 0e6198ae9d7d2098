use std::{collections::BTreeMap, ops::Range};

/// The parts of a blob that have arrived.
#[derive(Debug, Default)]
pub struct RangeSet {
    /// From start to end. No two overlap or touch.
    spans: BTreeMap<u64, u64>,
}

impl RangeSet {
    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) =
            self.spans.range(..=end).next_back().filter(|(_, last)| **last >= start)
        {
            self.spans.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.spans.insert(start, end);
    }

    /// The first byte from `offset` on that is not in the set.
    pub fn next_missing(&self, offset: u64) -> u64 {
        self.spans.range(..=offset).next_back().map_or(offset, |(_, end)| offset.max(*end))
    }

    /// The spans that start after `offset`.
    pub fn after(&self, offset: u64) -> impl Iterator<Item = Range<u64>> {
        self.spans.range(offset..).filter(move |(start, _)| **start > offset).map(|(start, end)| *start..*end)
    }

    /// The parts of `span` that are not in the set.
    pub fn missing(&self, span: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let gap_at = move |offset| {
            let start = self.next_missing(offset);
            let end = self.after(start).next().map_or(span.end, |next| next.start.min(span.end));
            (start < end).then_some(start..end)
        };
        std::iter::successors(gap_at(span.start), move |gap| gap_at(gap.end))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7439), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_a_flag_for_each_byte(spans in prop::collection::vec((0..40u64, 0..12u64), 0..30)) {
            let (mut set, mut flags) = (RangeSet::default(), [false; 64]);
            for (start, length) in spans {
                let span = start..start + length;
                prop_assert!(set.missing(span.clone()).flatten().eq(span.clone().filter(|at| !flags[*at as usize])));
                set.insert(span);
                flags[start as usize..(start + length) as usize].fill(true);

                prop_assert_eq!(set.next_missing(0), flags.iter().take_while(|flag| **flag).count() as u64);
                let runs = flags.split(|flag| !flag).filter(|run| !run.is_empty()).map(|run| run.len() as u64);
                prop_assert!(runs.eq(set.spans.iter().map(|(start, end)| end - start)));
            }
        }
    }
}
