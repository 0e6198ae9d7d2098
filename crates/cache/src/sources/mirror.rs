//! A mirror. It gets no caller's credential, and what it sends to the node's identity opens nothing to anyone.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use nearpull_oci::Name;
use nearpull_upstream::{Attempt, Error, Identity, Mirror};

use super::{
    Extent, Host, Miss, OpenRequest, Opened, Source,
    registry::{LastRedirect, open_at},
};
use crate::{
    SourceKind,
    access::{Authorities, Authority, Mode},
};

pub struct MirrorSource {
    authorities: Arc<Authorities>,
    mirror: Arc<Mirror>,
    name: Name,
    redirect: LastRedirect,
}

impl MirrorSource {
    pub fn new(authorities: Arc<Authorities>, mirror: Arc<Mirror>, name: Name) -> Self {
        Self { authorities, mirror, name, redirect: LastRedirect::default() }
    }

    async fn fetch(&self, wanted: &OpenRequest<'_>) -> Result<Opened, Miss> {
        let server = &self.mirror.endpoint;
        // Where it stands in for the registry, its answer saves a request to authorize the caller first.
        if self.mirror.resolves && wanted.grant.is_none() && !server.has_client_auth() {
            match open_at(
                &self.authorities,
                Authority::Mirror(&self.mirror),
                &self.redirect,
                self.kind(),
                wanted,
            )
            .await
            {
                Err(Error::Refused(_)) => {}
                opened => return opened.map_err(Miss::Unavailable),
            }
        }
        let grant = wanted.authorize(Mode::Records(&[], wanted.options)).await?;
        let open = async {
            let request = self.redirect.request(wanted);
            let response = server.send(&request, &Identity::Node).await?;
            self.redirect.note(&response);
            let size = server.blob_size(&request, &Identity::Node, &response).await;
            let extent = Extent::of(&response, size, wanted.ranges)?;
            Opened::new(grant, self.kind().as_str().into(), extent, response).if_covered()
        };
        open.await.map_err(Miss::Unavailable)
    }
}

impl Source for MirrorSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Mirror
    }

    fn host(&self) -> Host {
        Host::new(self.mirror.endpoint.origin(), self.mirror.endpoint.tuning())
    }

    fn open<'a>(&'a self, wanted: &'a OpenRequest<'a>) -> BoxFuture<'a, Result<Opened, Miss>> {
        async move {
            let (authorities, server) = (&self.authorities, &self.mirror.endpoint);
            if wanted.query.caller.is_hint() {
                return Err(Miss::Unavailable(Error::broken("a mirror is not asked on a hint")));
            }
            authorities.mirrors().check(server, &self.name).map_err(Miss::Unavailable)?;
            let error = match self.fetch(wanted).await {
                Err(Miss::Unavailable(error)) => error,
                opened => return opened,
            };
            let request = wanted.request();
            // One connection too many is no reason to leave the mirror.
            if wanted.options.attempt == Attempt::Optional
                && (wanted.grant.is_some() || error.is_throttling())
            {
                return Err(Miss::Final(error));
            } else if wanted.grant.is_none()
                && let Some(error) =
                    authorities.step_aside(&self.mirror, &wanted.query.caller, &request, &error)
            {
                return Err(Miss::Final(error));
            }
            authorities.mirrors().note(server, &self.name, &request.resource, &error);
            Err(Miss::Unavailable(error))
        }
        .boxed()
    }

    fn note_failure(&self, error: &Error) -> bool {
        self.authorities.mirrors().note_failure(&self.mirror.endpoint, &self.name, error);
        false
    }
}
