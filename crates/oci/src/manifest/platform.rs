use std::{fmt, str::FromStr};

use crate::{Descriptor, ParseError};

/// What an image runs on: `linux/amd64`, `linux/arm/v7`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub(crate) fn new(os: &str, architecture: &str, variant: Option<&str>) -> Self {
        let architecture = match architecture {
            "x86_64" | "x86-64" => "amd64",
            "aarch64" => "arm64",
            "x86" | "i386" => "386",
            "powerpc64" => "ppc64le",
            other => other,
        };
        // Each architecture's baseline is the same as naming no variant.
        let variant =
            variant.filter(|v| !matches!((architecture, *v), ("arm64", "v8") | ("amd64", "v1") | (_, "")));
        Self { os: os.into(), architecture: architecture.into(), variant: variant.map(Into::into) }
    }

    pub fn host() -> Self {
        Self::new("linux", std::env::consts::ARCH, None)
    }

    /// The entries of an index that a runtime on this platform may ask for, the one that it runs first: the exact matches,
    /// else the baseline builds, and then those that name no platform. containerd 2.1 fetches them all.
    pub fn select<'a>(&self, entries: &'a [Descriptor]) -> Vec<&'a Descriptor> {
        let distance = |entry: &Descriptor| match entry.platform.as_ref()? {
            other if (&other.os, &other.architecture) != (&self.os, &self.architecture) => None,
            other if other.variant == self.variant => Some(0),
            other if other.variant.is_none() => Some(1),
            // Only 32-bit ARM has no baseline. Elsewhere a variant asks for more than a runtime assumes of its CPU.
            _ => (self.variant.is_none() && self.architecture == "arm").then_some(2),
        };
        let least = entries.iter().filter_map(distance).min();
        let closest = entries.iter().filter(|entry| least.is_some() && distance(entry) == least);
        closest.chain(entries.iter().filter(|entry| entry.platform.is_none())).collect()
    }
}

impl FromStr for Platform {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let lower = text.trim().to_ascii_lowercase();
        let parts: Vec<&str> = lower.split('/').collect();
        let is_word = |part: &&str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_graphic());
        match parts[..] {
            [os, architecture] | [os, architecture, _] if parts.iter().all(is_word) => {
                Ok(Self::new(os, architecture, parts.get(2).copied()))
            }
            _ => Err(ParseError::new("platform", text, "write it like linux/amd64 or linux/arm/v7")),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{}", variant.escape_debug()))
    }
}

spelled_as_text!(Platform);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Digest;

    #[test]
    fn the_closest_entry_is_selected() {
        let entries = ["linux/amd64/v3", "linux/amd64", "linux/arm64/v8", "linux/arm/v6", "unknown/unknown"]
            .map(|text| Descriptor {
                digest: Digest::sha256(b""),
                size: 0,
                platform: text.parse().ok(),
                foreign: false,
            });
        let select = |text: &str| {
            let entry = text.parse::<Platform>().unwrap().select(&entries).into_iter().next()?;
            entry.platform.as_ref().map(Platform::to_string)
        };
        assert_eq!(select("linux/x86_64").as_deref(), Some("linux/amd64"));
        assert_eq!(select("linux/amd64/v2").as_deref(), Some("linux/amd64"));
        assert_eq!(select("Linux/ARM64").as_deref(), Some("linux/arm64"));
        assert_eq!(select("linux/arm").as_deref(), Some("linux/arm/v6"));
        assert_eq!(select("windows/amd64"), None);
        assert!("amd64".parse::<Platform>().is_err());
    }
}
