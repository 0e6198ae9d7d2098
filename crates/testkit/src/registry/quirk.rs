//! Ways in which real registries depart from the specification, and which ordinary clients put up with.

use crate::{Fault, Registry, Reply, When};

#[derive(Clone, Debug)]
pub enum Quirk {
    /// Redirects every request to the registry at this URL, as lscr.io and other Scarf names do.
    RedirectsTo(String),
    /// Answers a manifest HEAD with 404 though the GET succeeds, as Nexus and a cold Harbor proxy project do.
    NoManifestHead,
    /// Labels blobs `text/html`.
    HtmlBlobs,
    /// Answers any request that has a `Range` with 403.
    RefusesRanges,
    /// Challenges with `Basic realm=/`, which is not valid HTTP.
    UnquotedRealm,
    /// Answers 404 in place of every challenge and refusal.
    NeverChallenges,
    /// Challenges at `/v2/`, and elsewhere answers 404 in place of a challenge or refusal.
    ChallengesOnlyAtRoot,
    /// Answers 403 unless `User-Agent` starts with this.
    WantsUserAgent(&'static str),
}

impl Registry {
    /// A quirk is part of what the registry is, so unlike a fault it need not fire.
    pub fn adopt(&self, quirk: Quirk) {
        let when = match quirk {
            Quirk::NoManifestHead => When::manifests().method("HEAD"),
            Quirk::HtmlBlobs => When::blobs(),
            Quirk::ChallengesOnlyAtRoot => When::any().naming("/v2/"),
            _ => When::any(),
        };
        let edit = Fault::edit(move |request, reply| {
            let is_refusal = matches!(reply.status, 401 | 403);
            let agent = request.headers.get("user-agent").unwrap_or_default();
            match &quirk {
                Quirk::RedirectsTo(url) => Reply::redirect(&format!("{url}{}", request.target)),
                Quirk::NoManifestHead if reply.status == 200 => Reply::error(404, "MANIFEST_UNKNOWN"),
                Quirk::HtmlBlobs if reply.status < 300 => reply.header("content-type", "text/html"),
                Quirk::RefusesRanges if request.headers.get("range").is_some() => Reply::error(403, "DENIED"),
                Quirk::UnquotedRealm if reply.status == 401 => {
                    reply.header("www-authenticate", "Basic realm=/")
                }
                Quirk::NeverChallenges if is_refusal => Reply::error(404, "NAME_UNKNOWN"),
                Quirk::ChallengesOnlyAtRoot if is_refusal && request.path() != "/v2/" => {
                    Reply::error(404, "NAME_UNKNOWN")
                }
                Quirk::WantsUserAgent(wanted) if !agent.starts_with(wanted) => Reply::error(403, "DENIED"),
                _ => reply,
            }
        });
        self.if_asked(when, edit);
    }
}
