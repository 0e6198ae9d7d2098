//! The vocabulary of the OCI distribution API: names, digests, routes, ranges, manifests and error bodies.
//!
//! Nothing here does I/O. Text is parsed once into these types, and a value that exists is valid: it can go
//! into a URL, a file name or a log line with no further escaping.

/// Gives a type that has `FromStr` and `Display` the same spelling in serde and in `Debug`.
macro_rules! spelled_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <std::borrow::Cow<'_, str>>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    )+};
}

mod accept;
mod digest;
mod error;
mod image;
mod manifest;
mod name;
mod pattern;
mod range;
mod registry;
mod route;
mod tag_list;

pub use accept::Accept;
pub use digest::{Algorithm, Digest};
pub use error::{ErrorBody, ErrorCode, ParseError};
pub use image::ImageRef;
pub use manifest::platform::Platform;
pub use manifest::{Contents, Descriptor, MAX_MANIFEST_SIZE, Manifest, ManifestError, media_type};
pub use name::{Name, Reference, Repository, Tag};
pub use pattern::{Repositories, RepositoryPattern};
pub use range::{ByteRange, ContentRange};
pub use registry::{Registry, RegistryPattern};
pub use route::{Naming, Resource, Route, RouteError};
pub use tag_list::{TagList, next_page_query};

/// The settings of this crate's property tests: seeded, so that every run tries the same cases.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7439),
        failure_persistence: None,
        ..Default::default()
    }
}
