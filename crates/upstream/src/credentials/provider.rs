//! The kubelet's credential provider plug-ins, run as the kubelet runs them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nearpull_oci::{Registry, Repository};
use serde::Deserialize;
use tokio::process::Command;

use super::{Found, Login, best_fit, fit, program, read_text};
use crate::ExpiringMap;

const REPLIES: usize = 256;
const LONGEST_LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Deserialize)]
struct Config {
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Provider {
    name: String,
    api_version: String,
    match_images: Vec<String>,
    default_cache_duration: Option<String>,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    token_attributes: Option<TokenAttributes>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenAttributes {
    #[serde(default)]
    require_service_account: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    api_version: String,
    kind: String,
    cache_key_type: Reach,
    cache_duration: Option<String>,
    auth: Option<BTreeMap<String, Auth>>,
}

#[derive(Deserialize)]
struct Auth {
    username: String,
    password: String,
}

/// What a reply holds for.
#[derive(Clone, Copy, Deserialize)]
enum Reach {
    Image,
    Registry,
    Global,
}

impl Reach {
    const ALL: [Self; 3] = [Self::Image, Self::Registry, Self::Global];

    fn subject(self, registry: &Registry, repository: &Repository) -> String {
        match self {
            Self::Image => format!("{registry}/{repository}"),
            Self::Registry => registry.to_string(),
            Self::Global => String::new(),
        }
    }
}

pub struct Providers {
    config: PathBuf,
    bin_dir: PathBuf,
    /// By provider and subject.
    replies: ExpiringMap<(String, String), Arc<Reply>>,
}

impl Providers {
    pub fn new(config: PathBuf, bin_dir: PathBuf) -> Self {
        Self { config, bin_dir, replies: ExpiringMap::new(REPLIES) }
    }

    pub fn forget(&self, registry: &Registry, repository: &Repository) {
        let subjects = Reach::ALL.map(|reach| reach.subject(registry, repository));
        self.replies.retain(|(_, subject)| !subjects.contains(subject));
    }

    pub async fn find(&self, registry: &Registry, repository: &Repository) -> Found {
        let mut found = Ok(None);
        for provider in read_config(&self.config).await? {
            // A pod's service account is an identity that a proxy cannot take.
            let needs_pod =
                provider.token_attributes.as_ref().is_some_and(|token| token.require_service_account);
            if needs_pod || provider.match_images.iter().all(|key| fit(key, registry, repository).is_none()) {
                continue;
            }
            match self.reply(&provider, registry, repository).await {
                Ok(reply) => {
                    if let Some(Auth { username, password }) =
                        best_fit(reply.auth.iter().flatten(), registry, repository)
                    {
                        return Ok(Some(Login::Password {
                            username: username.clone(),
                            password: password.clone(),
                        }));
                    }
                }
                Err(problem) => found = Err(problem),
            }
        }
        found
    }

    async fn reply(
        &self,
        provider: &Provider,
        registry: &Registry,
        repository: &Repository,
    ) -> Result<Arc<Reply>, String> {
        let key = |reach: Reach| (provider.name.clone(), reach.subject(registry, repository));
        if let Some(reply) = Reach::ALL.into_iter().find_map(|reach| self.replies.get(&key(reach))) {
            return Ok(reply);
        }
        if provider.name.contains('/') {
            return Err(format!("the credential provider {:?} must be a name, not a path", provider.name));
        }

        let mut command = Command::new(self.bin_dir.join(&provider.name));
        command.args(provider.args.iter().flatten());
        command.envs(provider.env.iter().flatten().map(|variable| (&variable.name, &variable.value)));
        let image = Reach::Image.subject(registry, repository);
        let request = serde_json::json!({"apiVersion": provider.api_version, "kind": "CredentialProviderRequest", "image": image});
        let output = program::run(command, format!("{request}\n").as_bytes()).await?;

        let is_valid = |reply: &Reply| {
            reply.api_version == provider.api_version && reply.kind == "CredentialProviderResponse"
        };
        let reply =
            serde_json::from_slice(&output.stdout).ok().filter(|reply| output.succeeded && is_valid(reply));
        let reply = Arc::new(reply.ok_or_else(|| {
            format!("the credential provider {} failed or gave no valid reply", provider.name)
        })?);
        let lifetime = reply.cache_duration.as_ref().or(provider.default_cache_duration.as_ref());
        let lifetime = lifetime.and_then(|text| humantime::parse_duration(text).ok()).unwrap_or_default();
        self.replies.insert(key(reply.cache_key_type), reply.clone(), lifetime.min(LONGEST_LIFETIME));
        Ok(reply)
    }
}

/// A file, or as for the kubelet a directory of them.
async fn read_config(path: &Path) -> Result<Vec<Provider>, String> {
    let mut files = vec![path.to_owned()];
    if let Ok(mut directory) = tokio::fs::read_dir(path).await {
        files.clear();
        while let Ok(Some(file)) = directory.next_entry().await {
            files.push(file.path());
        }
        files.retain(|file| {
            file.extension()
                .is_some_and(|ending| ["json", "yaml", "yml"].iter().any(|known| ending == *known))
        });
        files.sort_unstable();
    }
    let mut providers = Vec::new();
    for file in files {
        // Not the parser's message, which quotes the file and so perhaps a secret in `env`.
        let invalid = |error: serde_saphyr::Error| {
            let line = error.location().map_or(1, |location| location.line());
            format!("{}:{line}: this is not a CredentialProviderConfig", file.display())
        };
        providers
            .extend(serde_saphyr::from_str::<Config>(&read_text(&file).await?).map_err(invalid)?.providers);
    }
    Ok(providers)
}
