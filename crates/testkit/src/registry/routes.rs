use std::sync::atomic::Ordering;

use serde_json::json;

use super::{State, access::Refusal};
use crate::{Auth, Kind, Reply, Request};

impl State {
    /// What a sound registry answers.
    pub(super) fn answer(&self, request: &Request) -> Reply {
        let (kind, name, last) = request.route();
        match kind {
            Kind::Token => return self.access.lock().log_in(request),
            Kind::Other if request.path() != "/v2/" => return Reply::new(404, "404 page not found"),
            Kind::Cdn if request.authorization().is_some() => {
                return Reply::new(400, "two kinds of authorization");
            }
            Kind::Cdn if !request.target.ends_with(&self.signature()[1..]) => {
                return Reply::new(403, "expired");
            }
            Kind::Cdn => {}
            _ => match self.access.lock().check(self.options.auth, request, name) {
                Err(refusal) => return self.refuse(name, &refusal),
                Ok(()) if kind == Kind::Other => return Reply::json(200, &json!({})),
                Ok(()) => {}
            },
        }
        let catalog = self.catalog.lock();
        let Some(repository) = catalog.get(name) else { return Reply::error(404, "NAME_UNKNOWN") };
        match (kind, repository.blobs.get(last)) {
            (Kind::Manifest, _) => repository.manifest(request, last),
            (Kind::Tags, _) => repository.tag_list(request, name),
            (Kind::Referrers, _) => repository.referrers(request, last),
            (_, None) => Reply::error(404, "BLOB_UNKNOWN"),
            (Kind::Blob, _) if self.options.cdn => {
                Reply::redirect(&format!("{}/{name}/signed/{last}{}", self.url(&self.cdn), self.signature()))
            }
            (_, Some(blob)) => {
                let range = request.headers.get("range");
                Reply::multipart(blob, range.filter(|_| self.options.multipart)).unwrap_or_else(|| {
                    Reply::ranged(blob, range).header("content-type", "application/octet-stream")
                })
            }
        }
    }

    /// A query that does not survive being decoded and encoded again.
    fn signature(&self) -> String {
        format!("?expires={}&signature=secret%2fsig+a%2Bb~%7E==&a", self.epoch.load(Ordering::SeqCst))
    }

    pub(super) fn challenge(&self, repository: Option<&str>) -> String {
        if self.options.auth == Auth::Basic {
            return r#"Basic realm="registry""#.into();
        }
        let scope = repository.map(|name| format!(r#",scope="repository:{name}:pull""#)).unwrap_or_default();
        format!(r#"Bearer realm="{}/token",service="registry"{scope}"#, self.url(&self.realm))
    }

    fn refuse(&self, repository: &str, refusal: &Refusal) -> Reply {
        let error = match (self.options.auth, refusal) {
            (Auth::Basic, Refusal::NotAllowed) => return Reply::error(403, "DENIED"),
            (Auth::Bearer, Refusal::BadCredential) => r#",error="invalid_token""#,
            (Auth::Bearer, Refusal::NotAllowed) => r#",error="insufficient_scope""#,
            _ => "",
        };
        let challenge = self.challenge(Some(repository).filter(|name| !name.is_empty()));
        Reply::error(401, "UNAUTHORIZED").header("www-authenticate", challenge + error)
    }
}
