//! Which pulls are asked for.

use std::{fmt, str::FromStr};

use nearpull_oci::{ImageRef, Name, ParseError, Reference};
use serde::{Deserialize, Serialize};

use super::{PodName, PullRecord};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullQuery {
    pub pod: Option<PodName>,
    pub image: Option<ImageFilter>,
    /// Only this many of the latest.
    pub limit: Option<usize>,
}

impl PullQuery {
    pub fn matches(&self, record: &PullRecord) -> bool {
        self.pod.as_ref().is_none_or(|pod| record.pods.contains(pod))
            && self.image.as_ref().is_none_or(|image| image.matches(record))
    }
}

/// An image as a user names it. With neither tag nor digest it means the whole repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImageFilter {
    pub name: Name,
    pub reference: Option<Reference>,
}

impl ImageFilter {
    fn matches(&self, record: &PullRecord) -> bool {
        record.image == self.name
            && match &self.reference {
                None => true,
                Some(Reference::Tag(tag)) => record.tag.as_ref() == Some(tag),
                Some(Reference::Digest(digest)) => record.digest.as_ref() == Some(digest),
            }
    }
}

impl FromStr for ImageFilter {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let ImageRef { name, reference } = text.parse()?;
        let has_reference = text.rsplit('/').next().is_some_and(|last| last.contains(':'));
        Ok(Self { name, reference: has_reference.then_some(reference) })
    }
}

impl fmt::Display for ImageFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reference.clone() {
            Some(reference) => ImageRef { name: self.name.clone(), reference }.fmt(f),
            None => self.name.fmt(f),
        }
    }
}

impl TryFrom<String> for ImageFilter {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<ImageFilter> for String {
    fn from(filter: ImageFilter) -> Self {
        filter.to_string()
    }
}

#[cfg(test)]
mod tests {
    use nearpull_oci::Digest;

    use super::*;
    use crate::PullResult;

    #[test]
    fn an_image_without_a_tag_means_every_tag() {
        let (name, digest) = ("localhost:5000/app".parse().unwrap(), Digest::sha256(b""));
        let record = PullRecord {
            tag: "1".parse().ok(),
            digest: Some(digest.clone()),
            ..PullRecord::new(String::new(), name, 0.0, PullResult::Complete)
        };
        let at_digest = format!("@{digest}");
        for (suffix, is_match) in
            [("", true), (":1", true), (&at_digest, true), (":latest", false), ("2", false)]
        {
            let filter: ImageFilter = format!("localhost:5000/app{suffix}").parse().unwrap();
            assert_eq!(filter.matches(&record), is_match, "{filter}");
            assert_eq!(filter.to_string().parse::<ImageFilter>().unwrap(), filter);
        }
    }

    #[test]
    fn a_pod_needs_its_namespace() {
        assert_eq!("shop/web-0".parse::<PodName>().unwrap().to_string(), "shop/web-0");
        for text in ["web-0", "/web", "shop/", "a/b/c", "shop/\x1b[2J"] {
            assert!(text.parse::<PodName>().is_err(), "{text}");
        }
    }
}
