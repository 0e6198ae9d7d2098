//! Docker's `config.json`, which is also the format of a pull Secret.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use base64::{
    Engine,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use nearpull_oci::{Name, Registry, Repository};
use serde::Deserialize;
use tokio::process::Command;

use super::{FAILURE_BACKOFF, Found, Login, best_fit, fit, program, read_text};
use crate::SingleFlight;

const HELPER_LIFETIME: Duration = Duration::from_secs(300);
/// The name under which Docker files its login for the Hub.
const HUB: &str = "https://index.docker.io/v1/";
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    /// Go, in which Docker and the kubelet are written, reads a `null` entry as an empty one.
    auths: Option<BTreeMap<String, Option<Auth>>>,
    cred_helpers: Option<BTreeMap<String, Option<String>>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
struct Auth {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

impl Auth {
    fn login(&self) -> Result<Option<Login>, &'static str> {
        let given = |field: &Option<String>| field.clone().filter(|text| !text.trim().is_empty());
        // Only a password may begin or end with a space.
        let word = |field: &Option<String>| given(field).map(|text| text.trim().to_owned());
        if let Some(token) = word(&self.registrytoken) {
            return Ok(Some(Login::RegistryToken(token)));
        } else if let Some(token) = word(&self.identitytoken) {
            return Ok(Some(Login::IdentityToken(token)));
        }
        let Some(encoded) = given(&self.auth) else {
            let pair = word(&self.username).zip(given(&self.password));
            return Ok(pair.map(|(username, password)| Login::Password { username, password }));
        };
        let decoded = BASE64
            .decode(encoded.split_whitespace().collect::<String>())
            .ok()
            .and_then(|b| String::from_utf8(b).ok());
        // `echo user:password | base64` adds a line end.
        let pair = decoded.as_deref().and_then(|text| text.trim_end_matches(['\r', '\n']).split_once(':'));
        let (username, password) = pair.ok_or("\"auth\" is not user:password in base64")?;
        Ok(Some(Login::Password { username: username.into(), password: password.into() }))
    }
}

pub struct Configs {
    paths: Vec<PathBuf>,
    /// By config file and registry.
    answers: SingleFlight<(PathBuf, Registry), Found>,
}

impl Configs {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, answers: SingleFlight::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub fn forget(&self, registry: &Registry) {
        self.paths
            .iter()
            .for_each(|path| self.answers.forget_if(&(path.clone(), registry.clone()), Result::is_ok));
    }

    /// A helper named for the registry, else a login in the file, else the helper for all.
    pub async fn find(&self, path: &Path, registry: &Registry, repository: &Repository) -> Found {
        let config: Config = serde_json::from_str(&without_comments(&read_text(path).await?))
            .map_err(|error| format!("{}:{}: this is not a Docker config", path.display(), error.line()))?;
        let named = best_fit(entries(&config.cred_helpers), registry, repository);
        if let (None, Some(auth)) = (named, best_fit(entries(&config.auths), registry, repository))
            && let Some(login) =
                auth.login().map_err(|problem| format!("{}: {registry}: {problem}", path.display()))?
        {
            return Ok(Some(login));
        }
        let Some(helper) = named.or(config.creds_store.as_ref()).filter(|name| !name.is_empty()).cloned()
        else {
            return Ok(None);
        };
        let server = if registry.is_docker_hub() { HUB } else { registry.as_str() }.to_owned();
        let ask = || async move {
            let found = ask_helper(&helper, &server).await;
            let lifetime = if matches!(found, Ok(Some(_))) { HELPER_LIFETIME } else { FAILURE_BACKOFF };
            Ok((found, lifetime))
        };
        self.answers.get((path.into(), registry.clone()), ask).await.map_err(|error| error.to_string())?
    }
}

/// The content of a pull Secret, by its type.
pub enum PullSecret {
    /// `kubernetes.io/dockerconfigjson`
    ConfigJson(Vec<u8>),
    /// `kubernetes.io/dockercfg`, which has only what the other has under `auths`.
    Dockercfg(Vec<u8>),
}

impl PullSecret {
    /// Those that the kubelet would try for `name`, in its order. It runs no helper and reads no token.
    /// `None` if it could not read the secret either.
    pub fn logins(&self, name: &Name) -> Option<Vec<Login>> {
        let auths = match self {
            Self::ConfigJson(json) => serde_json::from_slice::<Config>(json).ok()?.auths,
            Self::Dockercfg(json) => serde_json::from_slice(json).ok()?,
        };
        let mut logins = Vec::new();
        for (key, auth) in auths.into_iter().flatten().filter_map(|(key, auth)| Some((key, auth?))) {
            let login = Auth { identitytoken: None, registrytoken: None, ..auth }.login().ok()?;
            logins.extend(fit(&key, &name.registry, &name.repository).zip(login));
        }
        logins.sort_by_key(|(fit, _)| std::cmp::Reverse(*fit));
        Some(logins.into_iter().map(|(_, login)| login).collect())
    }
}

/// The entries that are not `null`.
fn entries<T>(map: &Option<BTreeMap<String, Option<T>>>) -> impl Iterator<Item = (&String, &T)> {
    map.iter().flatten().filter_map(|(key, value)| Some((key, value.as_ref()?)))
}

/// Empties the lines that are comments, so that the others keep their numbers. No JSON string spans lines.
fn without_comments(text: &str) -> String {
    let is_comment = |line: &str| ["//", "#"].iter().any(|mark| line.trim_start().starts_with(mark));
    text.lines().map(|line| if is_comment(line) { "" } else { line }).collect::<Vec<_>>().join("\n")
}

async fn ask_helper(helper: &str, server: &str) -> Found {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        username: String,
        secret: String,
    }
    if helper.contains('/') {
        return Err(format!("the credential helper {helper:?} must be a name, not a path"));
    }
    let program = format!("docker-credential-{helper}");
    let mut command = Command::new(&program);
    command.arg("get");
    let output = program::run(command, server.as_bytes()).await?;
    match serde_json::from_slice::<Reply>(&output.stdout).ok().filter(|_| output.succeeded) {
        Some(Reply { secret, .. }) if secret.is_empty() => Ok(None),
        Some(Reply { username, secret }) if username == "<token>" => Ok(Some(Login::IdentityToken(secret))),
        Some(Reply { username, secret }) => Ok(Some(Login::Password { username, password: secret })),
        None if output.stdout.trim_ascii_start().starts_with(b"credentials not found") => Ok(None),
        None => Err(format!("{program} failed or printed no credentials for {server}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn find(text: &str) -> Found {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Configs::new(Vec::new()).find(file.path(), &Registry::docker_hub(), &"org/app".parse().unwrap()).await
    }

    #[tokio::test]
    async fn a_login_is_found_however_the_file_was_made() {
        let login = Login::Password { username: "me".into(), password: "a:b".into() };
        for text in [
            r#"{"auths":{"https://index.docker.io/v1/":{"auth":"bWU6YTpi"}}}"#,
            "// CI\n{\"auths\": {\n  # Hub\n\"docker.io\": {\"username\": \" me \", \"password\": \"a:b\"}}}",
            "\u{feff}{\r\n\"auths\": {\"docker.io\": {\"auth\": \"bWU6\\nYTpiCg\"}}}\r\n",
            r#"{"auths":{"docker.io":{"auth":"eDp5"},"docker.io/org":{"username":"me","password":"a:b","auth":""}}}"#,
            r#"{"auths":{"quay.io":null,"docker.io/org":null,"docker.io":{"auth":"bWU6YTpi","email":null}}}"#,
            r#"{"auths":{"docker.io":{"auth":"bWU6YTpi"}},"credHelpers":{"docker.io":null},"credsStore":null}"#,
        ] {
            assert_eq!(find(text).await, Ok(Some(login.clone())), "{text}");
        }
        assert_eq!(find(r#"{"auths":{"quay.io":{"auth":"eDp5"}},"credHelpers":null}"#).await, Ok(None));
    }

    #[tokio::test]
    async fn a_broken_file_is_named_and_not_quoted() {
        for text in [r#"{"auths":"hunter2"}"#, r#"{"auths":{"docker.io":{"auth":"hunter2"}}}"#] {
            let problem = find(text).await.unwrap_err();
            assert!(problem.starts_with('/') && !problem.contains("hunter2"), "{problem}");
        }
    }

    #[test]
    fn a_pull_secret_gives_the_kubelets_logins_in_its_order() {
        let auths = r#"{"https://index.docker.io/v1/": {"auth": "aHViOng="}, "quay.io": {"auth": "cXVheTp4"},
    "docker.io/team": {"username": "team", "password": "x", "identitytoken": "unused"}, "docker.io/other": null}"#;
        let login = |user: &str| Login::Password { username: user.into(), password: "x".into() };
        let name = "docker.io/team/app".parse().unwrap();
        for secret in [
            PullSecret::Dockercfg(auths.into()),
            PullSecret::ConfigJson(format!(r#"{{"auths": {auths}}}"#).into()),
        ] {
            assert_eq!(secret.logins(&name), Some(vec![login("team"), login("hub")]));
        }
        assert_eq!(PullSecret::ConfigJson(b"{".into()).logins(&name), None);
    }
}
