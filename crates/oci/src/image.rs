use std::{fmt, str::FromStr};

use crate::{Digest, Name, ParseError, Reference, Registry, Tag};

/// An image as a pod names it: `nginx`, `ghcr.io/org/app:1`, `app:1@sha256:...`.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageRef {
    pub name: Name,
    pub reference: Reference,
}

impl FromStr for ImageRef {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        refuse_look_alikes(text)?;
        let text =
            ["docker://", "https://", "http://"].iter().find_map(|s| text.strip_prefix(s)).unwrap_or(text);
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest.parse::<Digest>()?)),
            None => (text, None),
        };
        let (registry, rest) = match rest.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host.eq_ignore_ascii_case("localhost") => {
                (host.parse()?, rest)
            }
            _ => (Registry::docker_hub(), rest),
        };
        let (repository, tag) = match rest.split_once(':') {
            Some((repository, tag)) => (repository, tag.parse()?),
            None => (rest, Tag::latest()),
        };
        // As in every runtime, a tag beside a digest is only a remark.
        let reference = digest.map_or(Reference::Tag(tag), Reference::Digest);
        Ok(Self { name: Name::new(registry, repository.parse()?), reference })
    }
}

/// Mistakes that would otherwise get a message about tags and ports, or pass for an image on Docker Hub.
fn refuse_look_alikes(text: &str) -> Result<(), ParseError> {
    let is_list = text.contains(|c: char| c.is_whitespace() || ",;\"'".contains(c));
    let is_id = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let digest = text.trim_start_matches('@').split_once(':').filter(|(_, hex)| !hex.contains('/'));
    if is_list {
        Err(ParseError::new("image", text, "write one image a line, with no dash, comma or quotes"))
    } else if is_id || digest.is_some_and(|(algorithm, _)| matches!(algorithm, "sha256" | "sha512")) {
        Err(ParseError::new(
            "image",
            text,
            "a digest needs its repository, as in registry.example/app@sha256:...",
        ))
    } else {
        Ok(())
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reference {
            Reference::Tag(tag) => write!(f, "{}:{tag}", self.name),
            Reference::Digest(digest) => write!(f, "{}@{digest}", self.name),
        }
    }
}

spelled_as_text!(ImageRef);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_forms_are_completed() {
        let digest = Digest::sha256(b"");
        for (text, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            (" org/app:1 ", "docker.io/org/app:1"),
            ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("https://GHCR.IO/org/app", "ghcr.io/org/app:latest"),
            ("localhost:5000/app:v1", "localhost:5000/app:v1"),
            (&format!("app:1@{digest}"), &format!("docker.io/library/app@{digest}")),
        ] {
            assert_eq!(text.parse::<ImageRef>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_list_or_a_bare_digest_is_not_taken_for_an_image() {
        let digest = Digest::sha256(b"");
        for text in ["a:1 b:2", "- a:1", "a:1,b:2", "\"a:1\"", "[a:1, b:2]", "image: a:1", "a:1\tb"] {
            assert!(text.parse::<ImageRef>().unwrap_err().to_string().contains("one image a line"), "{text}");
        }
        for text in [digest.to_string(), format!("@{digest}"), digest.hex(), "sha256:4f2a".into()] {
            assert!(
                text.parse::<ImageRef>().unwrap_err().to_string().contains("needs its repository"),
                "{text}"
            );
        }
    }

    #[test]
    fn the_error_names_the_wrong_part() {
        for (text, part) in
            [("Org/App", "repository"), ("app:", "tag"), ("app@1", "digest"), ("a..b/c", "registry")]
        {
            assert!(text.parse::<ImageRef>().unwrap_err().to_string().contains(part), "{text}");
        }
    }
}
