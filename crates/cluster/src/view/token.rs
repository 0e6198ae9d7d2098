//! The token that shows the guard that its caller has the viewer's role.
//!
//! The role may request tokens for one service account, which has no rights of its own. The guard checks the API
//! server's signature itself. A TokenReview would need a further permission, and would let any pod that reaches the
//! guard's port cause calls to the API server.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};

use crate::{Cluster, api::call};

/// Neither the API server nor anything else accepts a token with this audience.
pub const AUDIENCE: &str = "nearpull-view";
/// In seconds. It is the shortest that the API server grants.
pub const LIFETIME: u64 = 600;
/// In seconds, for a guard whose clock is ahead of the API server's.
const CLOCK_SKEW: u64 = 60;

/// Kubernetes lets every service account read this.
const KEYS_PATH: &str = "/openid/v1/jwks";
/// The keys are read when a token arrives, and at most this often.
const KEYS_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the token is not one that the API server has signed")]
    NotSigned,
    #[error("the token is not for the service account {0} with the audience {AUDIENCE}")]
    NotOurs(String),
    #[error("the token has expired, or the clock of the guard's node is wrong")]
    Expired,
    #[error("the token lasts longer than {LIFETIME} s")]
    TooLong,
    #[error("the guard {0}")]
    NoKeys(String),
}

/// A failure is remembered too, so that callers cannot make the guard flood the API server.
type Keys = Result<Arc<KeySet>, String>;

pub struct Verifier {
    cluster: Cluster,
    subject: String,
    keys: Mutex<Option<(Instant, Keys)>>,
}

impl Verifier {
    pub fn new(cluster: Cluster, account: &str) -> Self {
        let subject = format!("system:serviceaccount:{}:{account}", cluster.namespace());
        Self { cluster, subject, keys: Mutex::default() }
    }

    pub async fn check(&self, token: &str, now: u64) -> Result<(), Refusal> {
        self.keys()
            .await
            .map_err(Refusal::NoKeys)?
            .open(token)
            .ok_or(Refusal::NotSigned)?
            .admit(&self.subject, now)
    }

    async fn keys(&self) -> Keys {
        let mut known = self.keys.lock().await;
        if let Some((_, keys)) = known.as_ref().filter(|(read, _)| read.elapsed() < KEYS_LIFETIME) {
            return keys.clone();
        }
        let request = http::Request::get(KEYS_PATH).body(Vec::new()).map_err(|error| error.to_string())?;
        let keys =
            call("read the API server's keys at /openid/v1/jwks", self.cluster.client().request(request));
        let keys = keys.await.map(Arc::new).map_err(|error| error.to_string());
        known.insert((Instant::now(), keys)).1.clone()
    }
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Key>,
}

/// A JSON Web Key. Its own `alg` decides how a signature is checked, and never the token's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Key {
    alg: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    aud: Vec<String>,
    iat: u64,
    exp: u64,
}

impl KeySet {
    /// The token's claims, if one of the keys has signed it.
    fn open(&self, token: &str) -> Option<Claims> {
        let (signed, signature) = token.rsplit_once('.')?;
        let signature = decode(signature)?;
        self.keys.iter().find_map(|key| key.verify(signed.as_bytes(), &signature))?;
        serde_json::from_slice(&decode(signed.split_once('.')?.1)?).ok()
    }
}

impl Key {
    /// These four are the algorithms that Kubernetes signs with.
    fn verify(&self, message: &[u8], signature: &[u8]) -> Option<()> {
        let curve = match self.alg.as_str() {
            "RS256" => {
                let key = RsaPublicKeyComponents { n: decode(&self.n)?, e: decode(&self.e)? };
                return key.verify(&signature::RSA_PKCS1_2048_8192_SHA256, message, signature).ok();
            }
            "ES256" => &signature::ECDSA_P256_SHA256_FIXED,
            "ES384" => &signature::ECDSA_P384_SHA384_FIXED,
            "ES512" => &signature::ECDSA_P521_SHA512_FIXED,
            _ => return None,
        };
        let uncompressed_point = [vec![4], decode(&self.x)?, decode(&self.y)?].concat();
        UnparsedPublicKey::new(curve, uncompressed_point).verify(message, signature).ok()
    }
}

impl Claims {
    fn admit(&self, subject: &str, now: u64) -> Result<(), Refusal> {
        if self.sub != subject || self.aud != [AUDIENCE] {
            Err(Refusal::NotOurs(subject.into()))
        } else if self.exp.saturating_sub(self.iat) > LIFETIME {
            // The role can request a token for a year, which would outlive the loss of the role.
            Err(Refusal::TooLong)
        } else if now > self.exp.saturating_add(CLOCK_SKEW) {
            Err(Refusal::Expired)
        } else {
            Ok(())
        }
    }
}

fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text).ok()
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        rand::SystemRandom,
        signature::{EcdsaKeyPair, KeyPair},
    };
    use serde_json::json;

    use super::*;

    fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    #[test]
    fn only_a_token_that_one_of_the_keys_has_signed_is_opened() {
        for (alg, curve) in [
            ("ES256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            ("ES384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            ("ES512", &signature::ECDSA_P521_SHA512_FIXED_SIGNING),
        ] {
            let [ours, other] = [(); 2].map(|()| EcdsaKeyPair::generate(curve).unwrap());
            let point = &ours.public_key().as_ref()[1..];
            let (x, y) = point.split_at(point.len() / 2);
            let key = Key { alg: alg.into(), x: encode(x), y: encode(y), ..Key::default() };
            let keys = KeySet { keys: vec![Key::default(), key] };
            let text = |sub: &str| {
                let claims = json!({"sub": sub, "aud": [], "iat": 0, "exp": 0}).to_string();
                format!("{}.{}", encode(r#"{"alg":"none"}"#), encode(claims))
            };
            let sign =
                |key: &EcdsaKeyPair| encode(key.sign(&SystemRandom::new(), text("a").as_bytes()).unwrap());

            assert_eq!(keys.open(&format!("{}.{}", text("a"), sign(&ours))).unwrap().sub, "a");
            for (sub, signature) in [("b", sign(&ours)), ("a", sign(&other)), ("a", String::new())] {
                assert!(keys.open(&format!("{}.{signature}", text(sub))).is_none());
            }
            assert!(["", ".", "..", "é.é.é"].iter().all(|token| keys.open(token).is_none()));
        }
    }

    #[test]
    fn a_token_is_for_one_account_one_audience_and_ten_minutes() {
        let admit = |sub: &str, aud: &[&str], exp, now| {
            Claims { sub: sub.into(), aud: aud.iter().map(|it| it.to_string()).collect(), iat: 1000, exp }
                .admit("viewer", now)
        };
        assert_eq!(admit("viewer", &[AUDIENCE], 1600, 1600), Ok(()));
        assert_eq!(admit("viewer", &[AUDIENCE], 1600, 1661), Err(Refusal::Expired));
        assert_eq!(admit("viewer", &[AUDIENCE], 1601, 1000), Err(Refusal::TooLong));
        for (sub, aud) in [("pod", &[AUDIENCE][..]), ("viewer", &["api"]), ("viewer", &[AUDIENCE, "api"])] {
            assert_eq!(admit(sub, aud, 1600, 1000), Err(Refusal::NotOurs("viewer".into())));
        }
    }
}
