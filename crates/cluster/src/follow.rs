//! A live view of a set of objects.

use std::{collections::BTreeMap, convert::Infallible, fmt::Debug, pin::pin, time::Duration};

use futures_util::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tracing::warn;
pub use watcher::Config as Filter;

use crate::{Error, api::retry_delays};

const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Watches what `filter` selects, through any outage, keeping only what `project` makes of each object.
///
/// `publish` gets the whole set once it is known and after each change to it, never a part.
pub async fn follow<K, T>(
    api: Api<K>,
    filter: Filter,
    project: impl Fn(K) -> Option<T>,
    mut publish: impl FnMut(Vec<T>),
) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq,
{
    let namespace = api.namespace().map(str::to_owned);
    let entry = |object: K| ((object.namespace(), object.name_any()), project(object));
    let mut events = pin!(watcher(api, filter));
    let (mut items, mut listing) = (BTreeMap::new(), BTreeMap::new());
    let mut backoff = retry_delays(LONGEST_PAUSE);
    let mut complaint = String::new();
    while let Some(event) = events.next().await {
        let changed = match event {
            Ok(Event::Init) => {
                listing.clear();
                false
            }
            Ok(Event::InitApply(object)) => {
                listing.extend([entry(object)]);
                false
            }
            Ok(Event::InitDone) => {
                items = std::mem::take(&mut listing);
                true
            }
            Ok(Event::Apply(object)) => {
                let (key, item) = entry(object);
                items.insert(key, item.clone()).flatten() != item
            }
            Ok(Event::Delete(object)) => items.remove(&entry(object).0).flatten().is_some(),
            Err(error) => {
                if let Some(text) = describe(error).filter(|text| *text != complaint) {
                    warn!(kind = %K::plural(&()), namespace, "{text}; trying again");
                    complaint = text;
                }
                tokio::time::sleep(backoff.next().unwrap_or(LONGEST_PAUSE)).await;
                false
            }
        };
        if changed {
            backoff = retry_delays(LONGEST_PAUSE);
            complaint.clear();
            publish(items.values().flatten().cloned().collect());
        }
    }
    unreachable!("a watcher's stream is endless")
}

/// Follows until the whole set satisfies `holds`, and then ends the watch.
pub async fn until<K, T>(
    api: Api<K>,
    filter: Filter,
    project: impl Fn(K) -> Option<T>,
    holds: impl Fn(Vec<T>) -> bool,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq,
{
    let done = Notify::new();
    let check = |items| {
        if holds(items) {
            done.notify_one();
        }
    };
    tokio::select! {
        never = follow(api, filter, project, check) => match never {},
        () = done.notified() => {}
    }
}

fn describe(error: watcher::Error) -> Option<String> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        // Routine: the server has compacted its history, and the watcher lists again.
        WatchError(status) if status.code == 410 => None,
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            Some(Error::new("watch the API server", error).to_string())
        }
        other => Some(other.to_string()),
    }
}
