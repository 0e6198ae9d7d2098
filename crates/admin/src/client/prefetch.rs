//! The calls with which the agent prefetches.

use http::Method;
use nearpull_oci::Digest;
use serde::{Serialize, de::DeserializeOwned};

use super::{Client, DEADLINE, Error, Lines, REGISTRY_DEADLINE, Warming, decode, encode, within};
use crate::{ImageDescription, PrefetchLayersRequest, PrefetchRecord, PrefetchRequest, route};

impl Client {
    pub async fn prefetch_resolve(&self, request: &PrefetchRequest) -> Result<Digest, Error> {
        self.ask_registry(route::PREFETCH_RESOLVE, request).await
    }

    pub async fn prefetch_describe(&self, request: &PrefetchRequest) -> Result<ImageDescription, Error> {
        self.ask_registry(route::PREFETCH_DESCRIBE, request).await
    }

    pub async fn prefetch_layers(&self, request: &PrefetchLayersRequest) -> Result<Warming, Error> {
        let answer = within(DEADLINE, self.send(Method::POST, route::PREFETCH_LAYERS, encode(request)?));
        Ok(Warming(Lines::new(answer.await?)))
    }

    pub async fn report_prefetched(&self, record: &PrefetchRecord) -> Result<(), Error> {
        self.put(route::PREFETCHED, record).await
    }

    pub(super) async fn ask_registry<T: DeserializeOwned>(
        &self,
        route: &str,
        request: &impl Serialize,
    ) -> Result<T, Error> {
        let call = async { self.send(Method::POST, route, encode(request)?).await?.bytes().await };
        decode(&within(REGISTRY_DEADLINE, call).await?)
    }
}
