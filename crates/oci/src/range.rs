use std::{fmt, ops::Range};

/// One range of a `Range` header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ByteRange {
    /// `bytes=first-last`, both included.
    Closed { first: u64, last: u64 },
    /// `bytes=first-`
    From(u64),
    /// `bytes=-length`
    Suffix(u64),
}

/// Digits only. A number too large for 64 bits lies past the end of anything, as `u64::MAX` does.
fn number(text: &str) -> Option<u64> {
    let text = text.trim();
    (!text.is_empty() && text.bytes().all(|b| b.is_ascii_digit())).then(|| text.parse().unwrap_or(u64::MAX))
}

impl ByteRange {
    /// Reads a `Range` header. No ranges means the whole blob with a plain 200. That is the answer to a header that
    /// is malformed, and to `bytes=0-`, since a 206 to that makes containerd fetch in chunks, after which it can no
    /// longer fall back to the registry.
    pub fn parse(header: &str) -> Vec<Self> {
        let list = header.split_once('=').filter(|(unit, _)| unit.trim().eq_ignore_ascii_case("bytes"));
        let ranges =
            list.and_then(|(_, list)| list.split(',').map(Self::parse_one).collect::<Option<Vec<_>>>());
        ranges.filter(|ranges| !ranges.contains(&Self::From(0))).unwrap_or_default()
    }

    fn parse_one(spec: &str) -> Option<Self> {
        let (first, last) = spec.split_once('-')?;
        match (first.trim(), last.trim()) {
            ("", length) => number(length).map(Self::Suffix),
            (first, "") => number(first).map(Self::From),
            (first, last) => {
                let (first, last) = (number(first)?, number(last)?);
                (first <= last).then_some(Self::Closed { first, last })
            }
        }
    }

    /// The `Range` header for `ranges`, if there are any.
    pub fn header(ranges: &[Self]) -> Option<String> {
        let specs: Vec<String> = ranges.iter().map(Self::to_string).collect();
        (!specs.is_empty()).then(|| format!("bytes={}", specs.join(",")))
    }

    /// The range that asks for `span`, which is not empty. An end of `u64::MAX` is left open.
    pub fn of(span: Range<u64>) -> Self {
        match span.end {
            u64::MAX => Self::From(span.start),
            end => Self::Closed { first: span.start, last: end.saturating_sub(1) },
        }
    }

    /// The bytes that this selects from a blob of `size`. `None` is a 416.
    pub fn within(self, size: u64) -> Option<Range<u64>> {
        let span = match self {
            Self::Closed { first, last } => first..last.saturating_add(1).min(size),
            Self::From(first) => first..size,
            Self::Suffix(length) => size.saturating_sub(length)..size,
        };
        (!span.is_empty()).then_some(span)
    }
}

impl fmt::Display for ByteRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed { first, last } => write!(f, "{first}-{last}"),
            Self::From(first) => write!(f, "{first}-"),
            Self::Suffix(length) => write!(f, "-{length}"),
        }
    }
}

/// A `Content-Range` header. It has no span in a 416.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ContentRange {
    pub span: Option<Range<u64>>,
    pub size: u64,
}

impl ContentRange {
    pub fn parse(header: &str) -> Option<Self> {
        // Some servers write the unit with '=', or leave it out.
        let (span, size) =
            header.trim_start_matches("bytes").trim_start_matches([' ', '=']).split_once('/')?;
        let size = number(size).filter(|size| *size < u64::MAX)?;
        if span == "*" {
            return Some(Self { span: None, size });
        }
        let (first, last) = span.split_once('-')?;
        let (first, last) = (number(first)?, number(last)?);
        (first <= last && last < size).then(|| Self { span: Some(first..last + 1), size })
    }
}

impl fmt::Display for ContentRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.span {
            Some(span) => write!(f, "bytes {}-{}/{}", span.start, span.end.saturating_sub(1), self.size),
            None => write!(f, "bytes */{}", self.size),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_select_what_the_rfc_says() {
        let select = |header| ByteRange::parse(header)[0].within(10);
        assert_eq!(select("bytes=2-4"), Some(2..5));
        assert_eq!(select("bytes=2-99999999999999999999999"), Some(2..10));
        assert_eq!(select("Bytes=9-"), Some(9..10));
        assert_eq!(select("bytes=-3"), Some(7..10));
        assert_eq!(select("bytes=-30"), Some(0..10));
        assert_eq!(select("bytes=10-"), None);
        assert_eq!(select("bytes=-0"), None);
    }

    #[test]
    fn anything_else_asks_for_the_whole_blob() {
        for header in
            ["bytes=0-", "bytes=0-1,x", "bytes=5-6,0-", "bytes=4-2", "bytes=-", "bytes=+1-2", "lines=1-2", ""]
        {
            assert_eq!(ByteRange::parse(header), [], "{header}");
        }
    }

    #[test]
    fn an_impossible_content_range_is_refused() {
        for header in ["bytes 0-10/10", "bytes 5-4/10", "bytes 0-1/*", "bytes 0-1"] {
            assert_eq!(ContentRange::parse(header), None, "{header}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_selection_lies_in_the_blob_and_reads_back(
            header in "bytes=[0-9]{0,3}-[0-9]{0,3}(, ?[0-9]{1,3}-[0-9]{0,3}){0,2}",
            size in 0..500u64,
        ) {
            let ranges = ByteRange::parse(&header);
            prop_assert_eq!(&ByteRange::parse(&ByteRange::header(&ranges).unwrap_or_default()), &ranges);
            for range in ranges {
                let answer = ContentRange { span: range.within(size), size };
                prop_assert_eq!(ContentRange::parse(&answer.to_string()), Some(answer));
            }
        }
    }
}
