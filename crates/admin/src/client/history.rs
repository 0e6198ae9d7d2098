//! The calls about the account of pulls.

use super::{Client, Error};
use crate::{NewImage, PullNotes, PullQuery, PullRecord, PullTimeline, RuntimePull, route};

impl Client {
    pub async fn history(&self, query: &PullQuery) -> Result<Vec<PullRecord>, Error> {
        self.post(route::HISTORY, query).await
    }

    pub async fn totals(&self) -> Result<PullTimeline, Error> {
        self.get(route::TOTALS).await
    }

    pub async fn runtime_pulls(&self, notes: &PullNotes) -> Result<Vec<RuntimePull>, Error> {
        self.post(route::RUNTIME_PULLS, notes).await
    }

    pub async fn report_arrivals(&self, arrivals: &[NewImage]) -> Result<(), Error> {
        self.put(route::ARRIVALS, &arrivals).await
    }
}
