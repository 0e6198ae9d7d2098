//! A live view of a set of objects.

use std::{collections::BTreeMap, convert::Infallible, fmt::Debug, time::Duration};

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
/// The API server itself gives a list a minute.
const LIST_DEADLINE: Duration = Duration::from_secs(70);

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
    // The server answers such a list from its cache, but only if it is not paged. Otherwise each new node makes etcd scan.
    let filter = Filter { page_size: None, ..filter.any_semantic() };
    let start = || watcher(api.clone(), filter.clone()).boxed();
    let (mut events, mut is_listing) = (start(), true);
    let (mut items, mut listing) = (BTreeMap::new(), BTreeMap::new());
    let mut backoff = retry_delays(LONGEST_PAUSE);
    let mut complaint = String::new();
    loop {
        let deadline = if is_listing { LIST_DEADLINE } else { Duration::MAX };
        let Ok(Some(event)) = tokio::time::timeout(deadline, events.next()).await else {
            warn!(kind = %K::plural(&()), namespace, "the API server has not answered a list; trying again");
            events = start();
            continue;
        };
        let changed = match event {
            Ok(Event::Init) => {
                is_listing = true;
                listing.clear();
                false
            }
            Ok(Event::InitApply(object)) => {
                listing.extend([entry(object)]);
                false
            }
            Ok(Event::InitDone) => {
                (items, is_listing) = (std::mem::take(&mut listing), false);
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
