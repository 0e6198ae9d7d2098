//! The peers' certificate, kept in a Secret that every node mounts.
//!
//! Each certificate has an authority of its own, whose key is thrown away once it has signed. Kubelets refresh a
//! mount at different times, so renewal takes two steps: first the next authority joins `ca.crt`, and only when
//! every node has had time to trust it does its certificate become `tls.crt`.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use k8s_openapi::{
    ByteString,
    api::core::v1::Secret,
    jiff::{Timestamp, tz::TimeZone},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use tracing::{info, warn};

use crate::{
    api::retry_delays,
    api::{Cluster, Error, call},
    node::age,
};

pub const PEER_NAME: &str = "nearpull-peer";

/// When the newest certificate in the Secret was made. A Secret without it is the operator's, and is left alone.
const ISSUED: &str = "nearpull/issued-at";

const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = DAY.saturating_mul(90);
const RENEW_AFTER: Duration = DAY.saturating_mul(60);
const TRUST_SPREADS_IN: Duration = Duration::from_secs(3600);
const PERIOD: Duration = Duration::from_secs(10);

pub async fn keep(cluster: &Cluster, name: &str) -> Infallible {
    let secrets = cluster.in_own_namespace();
    let mut backoff = retry_delays(PERIOD);
    loop {
        let pause = match tend(&secrets, name).await {
            Ok(()) => {
                backoff = retry_delays(PERIOD);
                PERIOD
            }
            Err(error) => {
                warn!(secret = name, "{error}");
                backoff.next().unwrap_or(PERIOD)
            }
        };
        tokio::time::sleep(pause).await;
    }
}

/// Deletes the Secret if the guard made it.
pub async fn discard(cluster: &Cluster, name: &str) -> Result<(), Error> {
    const ACTION: &str = "delete the peers' Secret";
    let secrets = cluster.in_own_namespace::<Secret>();
    if call(ACTION, secrets.get_opt(name)).await?.as_ref().is_some_and(is_ours) {
        call(ACTION, secrets.delete(name, &DeleteParams::default())).await?;
    }
    Ok(())
}

async fn tend(secrets: &Api<Secret>, name: &str) -> Result<(), Error> {
    const ACTION: &str = "keep the peers' certificate";
    let stored = call(ACTION, secrets.get_opt(name)).await?;
    let is_new = stored.is_none();
    let mut secret = stored.unwrap_or_else(|| blank(name));
    let step = advance(&mut secret, Timestamp::now());
    let Some(step) = step.map_err(|error| Error::Failed { action: ACTION, cause: error.to_string() })? else {
        return Ok(());
    };
    if is_new {
        call(ACTION, secrets.create(&PostParams::default(), &secret)).await?;
    } else {
        call(ACTION, secrets.replace(name, &PostParams::default(), &secret)).await?;
    }
    info!(secret = name, "{step}");
    Ok(())
}

fn blank(name: &str) -> Secret {
    let mut secret = Secret { type_: Some("kubernetes.io/tls".into()), ..Default::default() };
    secret.metadata.name = Some(name.into());
    secret.annotations_mut().insert(ISSUED.into(), String::new());
    secret
}

fn is_ours(secret: &Secret) -> bool {
    secret.annotations().contains_key(ISSUED)
}

/// Takes the step that is due, if any, and says which.
fn advance(secret: &mut Secret, now: Timestamp) -> Result<Option<&'static str>, rcgen::Error> {
    let Some(issued) = secret.annotations().get(ISSUED) else { return Ok(None) };
    let age = age(issued.parse().unwrap_or_default(), now);
    let data = secret.data.get_or_insert_default();
    let has = |keys: &[&str]| keys.iter().all(|key| data.get(*key).is_some_and(|value| !value.0.is_empty()));
    let step = if !has(&["ca.crt", "tls.crt", "tls.key"]) || age >= LIFETIME {
        let new = Identity::issue(now)?;
        *data = BTreeMap::from([
            entry("ca.crt", new.authority),
            entry("tls.crt", new.crt),
            entry("tls.key", new.key),
        ]);
        "made the peers' certificate"
    } else if has(&["next.crt", "next.key"]) {
        if age < TRUST_SPREADS_IN {
            return Ok(None);
        }
        for (from, to) in [("next.crt", "tls.crt"), ("next.key", "tls.key")] {
            let value = data.remove(from).unwrap_or_default();
            data.insert(to.into(), value);
        }
        return Ok(Some("put the peers' next certificate into use"));
    } else if age >= RENEW_AFTER {
        let next = Identity::issue(now)?;
        let trusted = data.remove("ca.crt").unwrap_or_default();
        let trusted = String::from_utf8_lossy(&trusted.0);
        // The authority in use is the last; any before it has been out of use since the last renewal.
        let in_use = &trusted[trusted.rfind("-----BEGIN").unwrap_or_default()..];
        let trusted = format!("{in_use}{}", next.authority);
        data.extend([entry("ca.crt", trusted), entry("next.crt", next.crt), entry("next.key", next.key)]);
        "made the peers' next certificate"
    } else {
        return Ok(None);
    };
    secret.annotations_mut().insert(ISSUED.into(), format!("{now:.0}"));
    Ok(Some(step))
}

fn entry(key: &str, pem: String) -> (String, ByteString) {
    (key.into(), ByteString(pem.into_bytes()))
}

/// In PEM.
struct Identity {
    authority: String,
    crt: String,
    key: String,
}

impl Identity {
    fn issue(now: Timestamp) -> Result<Self, rcgen::Error> {
        let midnight = |time: Timestamp| {
            let date = TimeZone::UTC.to_datetime(time);
            rcgen::date_time_ymd(date.year().into(), date.month().unsigned_abs(), date.day().unsigned_abs())
        };
        let params = |common_name: &str, names: Vec<String>| {
            let mut params = CertificateParams::new(names)?;
            params.distinguished_name.push(DnType::CommonName, common_name);
            // A day's margin at each end, for nodes whose clocks are off.
            (params.not_before, params.not_after) = (midnight(now - DAY), midnight(now + LIFETIME + DAY));
            Ok::<_, rcgen::Error>(params)
        };

        let mut authority = params(&format!("nearpull peers {now:.0}"), Vec::new())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut peer = params(PEER_NAME, vec![PEER_NAME.into()])?;
        peer.use_authority_key_identifier_extension = true;
        peer.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        peer.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        let crt = peer.signed_by(&key, &authority)?.pem();
        Ok(Self { authority: authority.pem(), crt, key: key.serialize_pem() })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
        server::WebPkiClientVerifier,
        sign::CertifiedKey,
    };

    use super::*;

    fn file<'a>(secret: &'a Secret, name: &str) -> &'a [u8] {
        &secret.data.as_ref().unwrap()[name].0
    }

    /// Whether a node that mounts `verifier` accepts one that mounts `peer`, both as server and as client.
    fn accepts(verifier: &Secret, peer: &Secret, now: Timestamp) -> bool {
        let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let crt = CertificateDer::from_pem_slice(file(peer, "tls.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_slice(file(peer, "tls.key")).unwrap();
        CertifiedKey::from_der(vec![crt.clone()], key, &crypto).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(file(verifier, "ca.crt")).flatten());
        assert!(roots.len() <= 2);
        let roots = Arc::new(roots);
        let now = UnixTime::since_unix_epoch(age(Timestamp::UNIX_EPOCH, now));
        let client =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), crypto.clone()).build().unwrap();
        let server = WebPkiServerVerifier::builder_with_provider(roots, crypto).build().unwrap();
        client.verify_client_cert(&crt, &[], now).is_ok()
            && server.verify_server_cert(&crt, &[], &PEER_NAME.try_into().unwrap(), &[], now).is_ok()
    }

    fn made(now: Timestamp) -> Secret {
        let mut secret = blank("peer");
        advance(&mut secret, now).unwrap().unwrap();
        secret
    }

    #[test]
    fn through_a_year_a_node_that_is_one_step_behind_is_never_shut_out() {
        let start: Timestamp = "2030-01-01T12:00:00Z".parse().unwrap();
        let mut secret = made(start);
        let mut steps = 0;
        for hour in 0..365 * 24 {
            let now = start + Duration::from_secs(3600 * hour);
            let behind = secret.clone();
            if advance(&mut secret, now).unwrap().is_some() {
                steps += 1;
                assert!(accepts(&behind, &secret, now) && accepts(&secret, &behind, now), "{now}");
            }
        }
        assert_eq!(steps, 12, "two steps every 60 days");
    }

    #[test]
    fn a_certificate_that_expired_while_no_guard_ran_is_replaced_at_once() {
        let start = Timestamp::now();
        let (mut secret, later) = (made(start), start + DAY * 200);
        assert!(!accepts(&secret, &secret, later));
        advance(&mut secret, later).unwrap();
        assert!(accepts(&secret, &secret, later));
    }

    #[test]
    fn another_clusters_certificate_is_refused() {
        let now = Timestamp::now();
        assert!(!accepts(&made(now), &made(now), now));
    }

    #[test]
    fn the_operators_own_secret_is_left_alone() {
        let mut secret = Secret::default();
        assert_eq!(advance(&mut secret, Timestamp::now()).unwrap(), None);
        assert_eq!(secret, Secret::default());
    }
}
