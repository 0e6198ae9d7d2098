//! What registries have answered: for each key the last confirmation and the last denial. Readers judge between them.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::{try_join, try_join_all};
use nearpull_oci::Name;
use nearpull_policy::{Record, RecordKey, Status, Visibility};

use crate::{Bucket, Error, Problem, layout::Key};

const LARGEST: usize = 16 << 10;
/// How often a confirmation is written again while its image is in use. Its age is how a prune tells the last use.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

/// A record in the bucket.
#[derive(Debug, Clone)]
pub(crate) struct Stored {
    pub record: Record,
    pub written: SystemTime,
}

impl Bucket {
    /// All that is on record about `record_key` and about its repository, within the time that a pull may wait.
    pub async fn records(
        self: &Arc<Self>,
        name: &Name,
        record_key: &RecordKey,
    ) -> Result<Vec<Record>, Error> {
        let keys = [record_key.clone(), RecordKey::Repository].map(|record_key| {
            [Key::Confirmed(name.clone(), record_key.clone()), Key::Denied(name.clone(), record_key)]
        });
        let bucket = self.clone();
        let read = async move { try_join_all(keys.iter().flatten().map(|key| bucket.record(key))).await };
        Ok(self.in_time(read).await?.into_iter().flatten().map(|stored| stored.record).collect())
    }

    pub async fn confirmation(&self, name: &Name, record_key: &RecordKey) -> Result<Option<Record>, Error> {
        Ok(self.record(&Key::Confirmed(name.clone(), record_key.clone())).await?.map(|it| it.record))
    }

    /// The confirmation to write now that `record_key` has been used, if any. `own` is this node's.
    pub async fn renewal(
        &self,
        name: &Name,
        record_key: &RecordKey,
        own: Option<&Record>,
    ) -> Result<Option<Record>, Error> {
        let keys = [Key::Confirmed, Key::Denied].map(|key| key(name.clone(), record_key.clone()));
        let (stored, denial) = try_join(self.record(&keys[0]), self.record(&keys[1])).await?;
        Ok(renewal(own, stored, denial.and_then(|it| it.record.at), SystemTime::now()))
    }

    /// Records a denial, if it is news about something that the bucket holds. Returns whether it was.
    pub async fn deny(&self, denial: &Record) -> Result<bool, Error> {
        let Some(confirmation) = self.confirmation(&denial.name, &denial.key).await? else {
            return Ok(false);
        };
        let earlier = self.record(&Key::of(denial)).await?.map(|it| it.record);
        let is_news = is_news(denial, &confirmation, earlier.as_ref());
        if is_news {
            self.put_record(denial).await?;
        }
        Ok(is_news)
    }

    /// A damaged record counts as absent, and so is written again.
    pub(crate) async fn record(&self, key: &Key) -> Result<Option<Stored>, Error> {
        Ok(self.get(key, LARGEST).await?.and_then(|(bytes, written)| {
            let record = serde_json::from_slice(&bytes).ok().filter(|it| Key::of(it) == *key)?;
            Some(Stored { record, written })
        }))
    }

    pub(crate) async fn put_record(&self, record: &Record) -> Result<(), Error> {
        let json = serde_json::to_vec(record).map_err(|error| Error::new(Problem::Local, error))?;
        self.put(&Key::of(record), json.into(), "application/json").await
    }
}

fn renewal(
    own: Option<&Record>,
    stored: Option<Stored>,
    denied: Option<SystemTime>,
    now: SystemTime,
) -> Option<Record> {
    let Some(Stored { record: stored, written }) = stored else { return own.cloned() };
    let tells_use = !matches!(stored.key, RecordKey::Blob(_));
    let is_due = tells_use && now.duration_since(written).is_ok_and(|age| age >= RENEW_AFTER);
    // Readers disregard a date in the future, so it must not keep a true one out.
    let is_newer = |own: &Record| own.at > stored.at || stored.at > Some(now);
    let is_better = |own: &&Record| match own.status == stored.status {
        _ if own.is_relayed => false,
        // That a credential opens an image does not say that it needs one.
        true if own.visibility != stored.visibility => own.visibility > stored.visibility,
        true => {
            let ends_denial = denied.is_some() && stored.at <= denied && denied < own.at;
            is_newer(own) && (is_due || ends_denial || stored.is_relayed || stored.at > Some(now))
        }
        false => is_newer(own),
    };
    own.filter(is_better).cloned().or(is_due.then_some(stored))
}

fn is_news(denial: &Record, confirmation: &Record, earlier: Option<&Record>) -> bool {
    let adds_to = |earlier: &Record| match (&earlier.status, &denial.status) {
        // A policy's block outlasts a deletion.
        (Status::Refused, Status::Missing) => false,
        (before, now) => before != now || earlier.visibility != denial.visibility,
    };
    // What a stranger is told says nothing of private content, and must not replace what a reader was told.
    let is_relevant =
        denial.visibility != Visibility::Anyone || confirmation.visibility == Visibility::Anyone;
    is_relevant
        && denial.at > confirmation.at
        && earlier.filter(|it| it.at > confirmation.at).is_none_or(adds_to)
}

#[cfg(test)]
mod tests {
    use nearpull_oci::Digest;

    use super::*;

    fn minute(minute: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(60 * minute)
    }

    fn status(status: Status, at: u64) -> Record {
        let record_key = RecordKey::Tag { tag: "v1".parse().unwrap(), accept: 15 };
        let name = "registry.example/app".parse().unwrap();
        Record {
            name,
            key: record_key,
            status,
            visibility: Visibility::Anyone,
            at: Some(minute(at)),
            is_relayed: false,
        }
    }

    fn means(content: &str, at: u64) -> Record {
        status(
            Status::ResolvesTo {
                digest: Digest::sha256(content.as_bytes()),
                media_type: String::new(),
                size: 1,
            },
            at,
        )
    }

    /// At minute 100, with the stored record written at its own date.
    fn renew(own: &Record, stored: &Record, denied: Option<u64>) -> Option<Record> {
        let stored = Stored { record: stored.clone(), written: stored.at.unwrap() };
        renewal(Some(own), Some(stored), denied.map(minute), minute(100))
    }

    #[test]
    fn only_news_or_an_hours_use_is_written() {
        let (own, recent, old) = (means("a", 99), means("a", 90), means("a", 10));
        assert_eq!(renew(&own, &recent, None), None);
        assert_eq!(renew(&own, &recent, Some(80)), None);
        for (stored, denied) in
            [(&old, None), (&recent, Some(95)), (&means("b", 98), None), (&means("b", 999), None)]
        {
            assert_eq!(renew(&own, stored, denied), Some(own.clone()), "{stored:?}");
        }
    }

    #[test]
    fn a_weaker_record_renews_the_stored_one_and_does_not_replace_it() {
        let stored = means("a", 10);
        let relayed = Record { is_relayed: true, ..means("b", 99) };
        for own in [means("b", 5), relayed, Record { visibility: Visibility::Credential, ..means("a", 99) }] {
            assert_eq!(renew(&own, &stored, None), Some(stored.clone()), "{own:?}");
        }
    }

    #[test]
    fn a_denial_is_recorded_once_and_a_block_outlasts_a_deletion() {
        let (confirmed, missing, refused) =
            (means("a", 10), status(Status::Missing, 20), status(Status::Refused, 20));
        assert!(is_news(&missing, &confirmed, None) && is_news(&refused, &confirmed, Some(&missing)));
        assert!(
            !is_news(&missing, &confirmed, Some(&missing)) && !is_news(&missing, &confirmed, Some(&refused))
        );
        assert!(is_news(&missing, &confirmed, Some(&status(Status::Refused, 5))));
        assert!(!is_news(&missing, &means("a", 30), None));
    }

    #[test]
    fn a_denial_to_a_stranger_is_no_news_about_a_private_image() {
        let private = |record| Record { visibility: Visibility::Credential, ..record };
        let (confirmed, missing) = (private(means("a", 10)), status(Status::Missing, 20));
        assert!(!is_news(&missing, &confirmed, None) && is_news(&private(missing), &confirmed, None));
    }
}
