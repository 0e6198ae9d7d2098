use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering},
};

use parking_lot::Mutex;

use crate::{Blob, Call, Client, Image, Response, in_parallel};

pub(super) const LAYERS_AT_ONCE: usize = 3;

impl Client {
    /// Pulls as containerd does, and fails unless every byte is `image`'s. Unlike containerd it has nowhere
    /// to fall back to, and resumes nothing: see [`Self::pull_like`].
    pub fn pull(&self, reference: &str, image: &Image) -> io::Result<()> {
        let pull = StrictPull { client: self, authorization: Mutex::new(None) };
        let resolved = pull.send("HEAD", self.manifest(reference))?;
        if resolved.status != 200 || resolved.headers.get("docker-content-digest") != Some(image.digest()) {
            let Response { status, headers, .. } = resolved;
            return Err(io::Error::other(format!("{reference} resolved to {status} {headers:?}")));
        }
        for manifest in image.index.iter().chain([&image.manifest]) {
            pull.send("GET", self.manifest(manifest.digest()))?.verify(&manifest.content)?;
        }
        pull.blob(&image.config)?;
        let next = AtomicUsize::new(0);
        let workers = in_parallel(LAYERS_AT_ONCE, |_| {
            while let Some(layer) = image.layers.get(next.fetch_add(1, Ordering::Relaxed)) {
                pull.blob(layer)?;
            }
            Ok(())
        });
        workers.into_iter().collect()
    }

    /// The `Authorization` that answers a challenge.
    pub(super) fn answer(&self, challenge: &str) -> io::Result<String> {
        let parameter = |name: &str| Some(challenge.split_once(&format!("{name}=\""))?.1.split_once('"')?.0);
        let (true, Some(realm)) = (challenge.starts_with("Bearer"), parameter("realm")) else {
            return self.login.clone().ok_or_else(|| io::Error::other("challenged, with no login"));
        };
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.repository))
            .finish();
        let mut call = call_to(&format!("{realm}?{query}"))?;
        if let Some(login) = &self.login {
            call.headers.set("authorization", login);
        }
        match call.try_send("GET")? {
            answer if answer.status == 200 => {
                Ok(format!("Bearer {}", answer.json()["token"].as_str().unwrap()))
            }
            answer => Err(io::Error::other(format!("no token: {answer:?}"))),
        }
    }
}

struct StrictPull<'a> {
    client: &'a Client,
    /// The answer to the last challenge.
    authorization: Mutex<Option<String>>,
}

impl StrictPull<'_> {
    fn blob(&self, blob: &Blob) -> io::Result<()> {
        self.send("GET", self.client.blob(blob))?.verify(blob).map(drop)
    }

    /// Follows one challenge, then one redirect.
    fn send(&self, method: &str, mut call: Call) -> io::Result<Response> {
        if let Some(authorization) = &*self.authorization.lock() {
            call.headers.set("authorization", authorization);
        }
        let mut response = call.try_open(method)?;
        if let (401, Some(challenge)) = (response.status, response.headers.get("www-authenticate")) {
            let authorization = self.client.answer(challenge)?;
            response = call.header("authorization", &authorization).try_open(method)?;
            *self.authorization.lock() = Some(authorization);
        }
        match (response.status, response.headers.get("location")) {
            (302 | 307, Some(location)) => call_to(location)?.try_open(method),
            _ => Ok(response),
        }
    }
}

/// Only plain HTTP to a literal address: the client looks no name up.
pub(super) fn call_to(url: &str) -> io::Result<Call> {
    let call = url.strip_prefix("http://").and_then(|rest| {
        let (address, target) = rest.split_at(rest.find('/')?);
        Some(Call::new(address.parse().ok()?, target))
    });
    call.ok_or_else(|| io::Error::other(format!("cannot follow {url}")))
}
