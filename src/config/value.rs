//! Single values as people write them. The file, variables and flags all read them the same way.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use ipnet::IpNet;
use nearpull_cache::Rate;
use nearpull_oci::{Registry, RegistryPattern, RepositoryPattern};
use nearpull_store::Amount;

/// Longer than any wait makes sense for, and far from where clock arithmetic overflows.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// A smaller number with no unit was hardly meant as bytes.
const FEWEST_BARE_BYTES: f64 = 1e6;

pub trait Value: Sized {
    /// `text` has no spaces around it. The error says what is wrong and what to write.
    fn parse(text: &str) -> Result<Self, String>;
}

/// Reads a flag as the file would: `#[arg(value_parser = flag::<Duration>)]`.
pub fn flag<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text.trim())
}

macro_rules! from_str {
    ($($kind:ty => $advice:literal,)+) => {$(
        impl Value for $kind {
            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| format!("{text:?} is not {}", $advice))
            }
        }
    )+};
}

from_str! {
    String => "text",
    NonZeroUsize => "a whole number above 0",
    ByteSize => "a size: write it like 500MiB, 20Gi or 20 GB",
    tracing::Level => "a log level: write error, warn, info, debug or trace",
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        text.to_ascii_lowercase().parse().map_err(|_| format!("{text:?} is not true or false"))
    }
}

impl Value for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        Addresses::parse(text).map(|addresses| addresses.first)
    }
}

/// One address, or for `localhost` both loopbacks.
#[derive(Clone, Copy)]
pub struct Addresses {
    first: SocketAddr,
    second: Option<SocketAddr>,
}

impl Addresses {
    pub fn localhost(port: u16) -> Self {
        Self { first: (Ipv4Addr::LOCALHOST, port).into(), second: Some((Ipv6Addr::LOCALHOST, port).into()) }
    }

    /// In order, each address once.
    pub fn flatten(list: &[Self]) -> Vec<SocketAddr> {
        let mut seen = HashSet::new();
        list.iter()
            .flat_map(|it| [it.first].into_iter().chain(it.second))
            .filter(|it| seen.insert(*it))
            .collect()
    }
}

impl Value for Addresses {
    fn parse(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let bare = lower.strip_prefix("http://").unwrap_or(&lower).trim_end_matches('/');
        if let Some(port) = bare.strip_prefix("localhost:").and_then(|port| port.parse().ok()) {
            return Ok(Self::localhost(port));
        }
        // Brackets may stand round an IPv4 address too, since a template cannot know a node's address family.
        let address = bare.parse().or_else(|_| bare.replace(['[', ']'], "").parse());
        address.map(|first| Self { first, second: None }).map_err(|_| {
            format!("{text:?} is not an address with a port: write it like 127.0.0.1:7439 or [::1]:7439")
        })
    }
}

impl Value for Amount {
    fn parse(text: &str) -> Result<Self, String> {
        if text.parse().is_ok_and(|bytes: f64| bytes > 0.0 && bytes < FEWEST_BARE_BYTES) {
            return Err(format!("{text:?} needs a unit: write it like 500MiB, 20GiB or 20%"));
        }
        let Some(share) = text.strip_suffix('%') else {
            return ByteSize::parse(text).map(|size| Self::Bytes(size.0));
        };
        let share = share.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share));
        share.map(Self::Percent).ok_or_else(|| format!("{text:?} is not a share of the disk from 0% to 100%"))
    }
}

impl Value for Rate {
    fn parse(text: &str) -> Result<Self, String> {
        let advice = "write the bytes a second, like 50MiB";
        // To a size parser, Mbit and Mb/s would be megabytes.
        let size = text.strip_suffix("/s").unwrap_or(text).trim_end();
        if size.ends_with('b') || size.ends_with("bit") || size.ends_with("ps") {
            return Err(format!("{text:?} looks like bits: {advice}"));
        }
        let size: ByteSize = size.parse().map_err(|_| format!("{text:?} is not a rate: {advice}"))?;
        Self::new(size.0)
            .ok_or_else(|| format!("{text:?} is under 16KiB: {advice}, or leave it out for no limit"))
    }
}

/// A duration that must not be zero.
pub struct Timeout(pub Duration);

impl Value for Timeout {
    fn parse(text: &str) -> Result<Self, String> {
        let duration = Some(Duration::parse(text)?).filter(|duration| duration.as_millis() > 0);
        duration.map(Self).ok_or_else(|| "this must be at least 1ms".into())
    }
}

/// How many there may be of something.
pub struct Limit(pub usize);

impl Value for Limit {
    fn parse(text: &str) -> Result<Self, String> {
        let limit = text.parse().ok().filter(|limit| (1..=1_000_000).contains(limit));
        limit.map(Self).ok_or_else(|| format!("{text:?} is not a whole number from 1 to 1000000"))
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("a path cannot be empty".into()) } else { Ok(text.into()) }
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        // To humantime, 5M would be five months.
        let duration = humantime::parse_duration(&text.to_ascii_lowercase())
            .ok()
            .filter(|duration| *duration <= LONGEST);
        duration.ok_or_else(|| {
            format!("{text:?} is not a duration of up to a year: write it like 500ms, 3s or 5m")
        })
    }
}

impl Value for IpNet {
    fn parse(text: &str) -> Result<Self, String> {
        let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(Self::from));
        network.ok_or_else(|| format!("{text:?} is not a network: write it like 10.0.0.0/8"))
    }
}

/// As in `https://index.docker.io/v1/`, which is how Docker's own files name the Hub.
fn without_api_path(text: &str) -> &str {
    let text = text.trim().trim_end_matches('/');
    text.strip_suffix("/v1").or(text.strip_suffix("/v2")).unwrap_or(text)
}

impl Value for Registry {
    fn parse(text: &str) -> Result<Self, String> {
        without_api_path(text).parse::<Self>().map_err(|error| error.to_string())
    }
}

impl Value for RepositoryPattern {
    fn parse(text: &str) -> Result<Self, String> {
        // A repository's path may end in /v2 as well.
        let host = Some(without_api_path(text)).filter(|host| host.parse::<RegistryPattern>().is_ok());
        host.unwrap_or(text).parse::<Self>().map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_common_spelling() {
        for (text, bytes) in
            [("20GiB", 20 << 30), (" 20Gi ", 20 << 30), ("20 GB", 20_000_000_000), ("1.5kib", 1536)]
        {
            assert_eq!(flag::<ByteSize>(text), Ok(ByteSize(bytes)), "{text}");
        }
        assert!(flag::<ByteSize>("1,5GiB").is_err() && flag::<ByteSize>("-1GiB").is_err());
    }

    #[test]
    fn a_duration_needs_a_unit() {
        assert_eq!(flag("1m 30s"), Ok(Duration::from_secs(90)));
        assert_eq!(flag("1.5 s"), Ok(Duration::from_millis(1500)));
        assert!(flag::<Duration>("3").unwrap_err().contains("3s"));
    }
}
