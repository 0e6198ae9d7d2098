//! A client that shows what general ones hide: when each byte arrives, and how a connection ends.

mod call;
mod connection;
mod pull;
mod runtime;

use std::net::SocketAddr;

pub use call::{Answer, Call};
pub use connection::{Connection, Response};
pub use runtime::{Pull, Runtime};

use crate::{Blob, basic, media};

/// Requests about one repository at one address, each on a connection of its own.
#[derive(Clone, Debug)]
pub struct Client {
    address: SocketAddr,
    repository: String,
    ns: Option<String>,
    authorization: Option<String>,
    login: Option<String>,
}

impl Client {
    pub fn new(address: SocketAddr, repository: &str) -> Self {
        Self { address, repository: repository.into(), ns: None, authorization: None, login: None }
    }

    pub fn ns(self, registry: &str) -> Self {
        Self { ns: Some(registry.into()), ..self }
    }

    /// A client that sends this `Authorization` with every request.
    pub fn presenting(&self, authorization: &str) -> Self {
        Self { authorization: Some(authorization.into()), ..self.clone() }
    }

    /// A client whose pulls answer challenges with this login, as a pod with a pull secret does.
    pub fn with_login(&self, user: &str, password: &str) -> Self {
        Self { login: Some(basic(user, password)), ..self.clone() }
    }

    pub fn manifest(&self, reference: &str) -> Call {
        let types =
            [media::DOCKER_MANIFEST, media::DOCKER_LIST, media::OCI_MANIFEST, media::OCI_INDEX, "*/*"];
        self.path(&format!("manifests/{reference}")).header("accept", &types.join(", "))
    }

    pub fn blob(&self, blob: &Blob) -> Call {
        self.path(&format!("blobs/{}", blob.digest()))
    }

    /// A request for `/v2/<repository>/<rest>`.
    pub fn path(&self, rest: &str) -> Call {
        let mut target = format!("/v2/{}/{rest}", self.repository);
        if let Some(ns) = &self.ns {
            target.push(if rest.contains('?') { '&' } else { '?' });
            target += &form_urlencoded::Serializer::new(String::new()).append_pair("ns", ns).finish();
        }
        let call = Call::new(self.address, &target);
        match &self.authorization {
            Some(authorization) => call.header("authorization", authorization),
            None => call,
        }
    }
}
