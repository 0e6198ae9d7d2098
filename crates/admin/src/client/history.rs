//! The calls about the account of pulls.

use super::{Client, Error};
use crate::{PullQuery, PullRecord, PullTimeline, route};

impl Client {
    pub async fn history(&self, query: &PullQuery) -> Result<Vec<PullRecord>, Error> {
        self.post(route::HISTORY, query).await
    }

    pub async fn totals(&self) -> Result<PullTimeline, Error> {
        self.get(route::TOTALS).await
    }
}
