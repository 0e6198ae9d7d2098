//! What a user logs in with, as opposed to a token that a registry has issued for it.

use std::fmt;

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use http::HeaderValue;
use nearpull_oci::Digest;
use serde::{Deserialize, Serialize};

/// Marks a token of nearpull's own realm, which is never sent on.
const WRAPPED: &str = "nearpull-login.";

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Login {
    Password {
        username: String,
        password: String,
    },
    /// An OAuth refresh token.
    IdentityToken(String),
    /// A bearer token for the registry itself.
    RegistryToken(String),
}

impl Login {
    pub fn basic(&self) -> Option<HeaderValue> {
        let Self::Password { username, password } = self else { return None };
        let encoded = BASE64_STANDARD.encode(format!("{username}:{password}"));
        let mut header = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
        header.set_sensitive(true);
        Some(header)
    }

    pub fn of_basic(header: &HeaderValue) -> Option<Self> {
        let pair =
            String::from_utf8(BASE64_STANDARD.decode(header.as_bytes().strip_prefix(b"Basic ")?).ok()?)
                .ok()?;
        let (username, password) = pair.split_once(':').filter(|_| pair != ":")?;
        Some(Self::Password { username: username.into(), password: password.into() })
    }

    /// A token that stands for `login`, or for having none.
    pub fn wrap(login: Option<&Self>) -> String {
        WRAPPED.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&login).unwrap_or_default())
    }

    /// `None` unless it is a token of [`Self::wrap`].
    pub fn unwrap(token: &[u8]) -> Option<Option<Self>> {
        let json = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(WRAPPED.as_bytes())?);
        Some(json.ok().and_then(|json| serde_json::from_slice(&json).ok()?))
    }

    /// Stands for it in memory, where it is only to be recognised.
    pub fn fingerprint(&self) -> Digest {
        Digest::sha256(Self::wrap(Some(self)).as_bytes())
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login")
    }
}
