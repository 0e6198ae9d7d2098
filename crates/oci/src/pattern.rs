use std::{fmt, str::FromStr};

use globset::{Glob, GlobMatcher};

use crate::{Name, ParseError, Registry, RegistryPattern};

const LONGEST_PATH: usize = 255;

/// Some repositories: a host, and optionally a path in which `*` stands for any text, slashes included.
///
/// Host and path are matched apart, so that no `*` can reach from one into the other. A host is a registry,
/// `*.example.com` or `*`. With no path it means all of its repositories.
#[derive(Clone)]
pub struct RepositoryPattern {
    /// If absent, any.
    host: Option<RegistryPattern>,
    path: Option<GlobMatcher>,
}

impl RepositoryPattern {
    pub fn matches(&self, name: &Name) -> bool {
        let repository = name.repository.as_str();
        // As in an image's name, docker.io/nginx means docker.io/library/nginx.
        let short = repository
            .strip_prefix("library/")
            .filter(|short| name.registry.is_docker_hub() && !short.contains('/'));
        let has_path =
            |path: &GlobMatcher| path.is_match(repository) || short.is_some_and(|it| path.is_match(it));
        self.matches_host(&name.registry) && self.path.as_ref().is_none_or(has_path)
    }

    /// Whether the host part alone matches.
    pub fn matches_host(&self, registry: &Registry) -> bool {
        self.host.as_ref().is_none_or(|host| host.matches(registry))
    }
}

impl FromStr for RepositoryPattern {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mistake = |rule| ParseError::new("repository pattern", text, rule);
        let bare = text.trim().trim_end_matches('/');
        let bare = match bare.split_once("://") {
            Some((scheme, rest)) if ["http", "https"].contains(&&*scheme.to_ascii_lowercase()) => rest,
            _ => bare,
        };
        let (host, path) = bare.split_once('/').map_or((bare, None), |(host, path)| (host, Some(path)));
        let is_host = host.contains(['.', ':', '*']) || host.eq_ignore_ascii_case("localhost");
        if path.is_some() && !is_host {
            return Err(mistake("begin with the registry, as in docker.io/bitnami/*"));
        }
        Ok(Self {
            host: (host != "*").then(|| host.parse()).transpose()?,
            path: path.map(glob).transpose().map_err(mistake)?,
        })
    }
}

fn glob(path: &str) -> Result<GlobMatcher, &'static str> {
    let rule = "in the path, write at most 255 lower-case letters, digits, '/', '.', '_', '-' and '*'";
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "/._-*".contains(c);
    if path.contains([':', '@']) {
        return Err("a pattern names repositories, so leave out the tag or digest");
    } else if path.len() > LONGEST_PATH || !path.chars().all(is_allowed) || path.split('/').any(str::is_empty)
    {
        return Err(rule);
    }
    // To globset, `**` has rules of its own.
    let mut chars: Vec<char> = path.chars().collect();
    chars.dedup_by(|a, b| (*a, *b) == ('*', '*'));
    Glob::new(&String::from_iter(chars)).map(|glob| glob.compile_matcher()).map_err(|_| rule)
}

impl fmt::Display for RepositoryPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Some(host) => write!(f, "{host}")?,
            None => f.write_str("*")?,
        }
        self.path.iter().try_for_each(|path| write!(f, "/{}", path.glob()))
    }
}

impl PartialEq for RepositoryPattern {
    fn eq(&self, other: &Self) -> bool {
        self.host == other.host
            && self.path.as_ref().map(GlobMatcher::glob) == other.path.as_ref().map(GlobMatcher::glob)
    }
}

impl Eq for RepositoryPattern {}

spelled_as_text!(RepositoryPattern);

/// The repositories that any of some patterns match. The default is none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Repositories(Vec<RepositoryPattern>);

impl Repositories {
    pub fn all() -> Self {
        Self(vec![RepositoryPattern { host: None, path: None }])
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn patterns(&self) -> &[RepositoryPattern] {
        &self.0
    }
}

impl From<Vec<RepositoryPattern>> for Repositories {
    fn from(patterns: Vec<RepositoryPattern>) -> Self {
        Self(patterns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_and_path_are_matched_apart() {
        for (pattern, name, expected) in [
            ("docker.io/bitnami/*", "docker.io/bitnami/redis", true),
            ("docker.io/bitnami/*", "docker.io/bitnami/charts/redis", true),
            ("docker.io/bitnami/**", "docker.io/bitnami/redis", true),
            ("docker.io/bitnami/*", "docker.io/bitnamilegacy/redis", false),
            ("docker.io/bitnami/*", "quay.io/bitnami/redis", false),
            ("docker.io/bitnami", "docker.io/bitnami/redis", false),
            ("index.docker.io/nginx", "docker.io/library/nginx", true),
            ("docker.io/library/*", "docker.io/nginx", true),
            ("quay.io/nginx", "quay.io/library/nginx", false),
            ("*.example.com/team/*", "a.example.com/team/app", true),
            ("*.example.com/team/*", "other.test/a.example.com/team/app", false),
            ("*.example.com", "other.test/a.example.com", false),
            ("*/team/*", "other.test/team/app", true),
            ("*/team/*", "other.test/a/team/app", false),
            ("registry.example/*-base", "registry.example/a/b-base", true),
            ("registry.example/*", "registry.example:5000/app", false),
            (" HTTPS://Registry.Example:5000/ ", "registry.example:5000/a/b", true),
            ("registry", "registry/app", true),
            ("*", "other.test/app", true),
        ] {
            let parsed: RepositoryPattern = pattern.parse().unwrap();
            assert_eq!(parsed.matches(&name.parse().unwrap()), expected, "{pattern} {name}");
            assert_eq!(parsed.to_string().parse::<RepositoryPattern>().unwrap(), parsed);
        }
    }

    #[test]
    fn a_pattern_that_could_never_match_is_refused_with_its_cause() {
        for (pattern, cause) in [
            ("bitnami/*", "begin with the registry"),
            ("docker.io/nginx:1.*", "leave out the tag"),
            ("docker.io/Team/*", "lower-case"),
            ("docker.io/{a,b}", "lower-case"),
            ("docker.io//a", "lower-case"),
            ("registry.*/a", "host name"),
            ("", "host name"),
        ] {
            let error = pattern.parse::<RepositoryPattern>().unwrap_err().to_string();
            assert!(error.contains(cause), "{pattern}: {error}");
        }
    }
}
