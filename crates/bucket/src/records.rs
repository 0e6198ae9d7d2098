//! What registries have said: for each topic the last confirmation and the last denial. Readers judge between them.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::{try_join, try_join_all};
use nearpull_oci::Name;
use nearpull_store::{Said, SeenBy, Statement, Topic};

use crate::{Bucket, Error, Problem, layout::Key};

const LARGEST: usize = 16 << 10;
/// How often a confirmation is written again while its image is in use. Its age is how a prune tells the last use.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

/// A statement in the bucket.
#[derive(Debug, Clone)]
pub(crate) struct Stored {
    pub statement: Statement,
    pub written: SystemTime,
}

impl Bucket {
    /// All that is on record about `topic` and about its repository, within the time that a pull may wait.
    pub async fn statements(self: &Arc<Self>, name: &Name, topic: &Topic) -> Result<Vec<Statement>, Error> {
        let keys = [topic.clone(), Topic::Repository]
            .map(|topic| [Key::Confirmed(name.clone(), topic.clone()), Key::Denied(name.clone(), topic)]);
        let bucket = self.clone();
        let read = async move { try_join_all(keys.iter().flatten().map(|key| bucket.statement(key))).await };
        Ok(self.in_time(read).await?.into_iter().flatten().map(|stored| stored.statement).collect())
    }

    pub async fn confirmation(&self, name: &Name, topic: &Topic) -> Result<Option<Statement>, Error> {
        Ok(self.statement(&Key::Confirmed(name.clone(), topic.clone())).await?.map(|it| it.statement))
    }

    /// The confirmation to write now that `topic` has been used, if any. `own` is this node's.
    pub async fn renewal(
        &self,
        name: &Name,
        topic: &Topic,
        own: Option<&Statement>,
    ) -> Result<Option<Statement>, Error> {
        let keys = [Key::Confirmed, Key::Denied].map(|key| key(name.clone(), topic.clone()));
        let (stored, denial) = try_join(self.statement(&keys[0]), self.statement(&keys[1])).await?;
        Ok(renewal(own, stored, denial.map(|it| it.statement.at), SystemTime::now()))
    }

    /// Records a denial, if it is news about something that the bucket holds. Returns whether it was.
    pub async fn deny(&self, denial: &Statement) -> Result<bool, Error> {
        let Some(confirmation) = self.confirmation(&denial.name, &denial.topic).await? else {
            return Ok(false);
        };
        let earlier = self.statement(&Key::of(denial)).await?.map(|it| it.statement);
        let is_news = is_news(denial, &confirmation, earlier.as_ref());
        if is_news {
            self.put_statement(denial).await?;
        }
        Ok(is_news)
    }

    /// A damaged statement counts as absent, and so is written again.
    pub(crate) async fn statement(&self, key: &Key) -> Result<Option<Stored>, Error> {
        Ok(self.get(key, LARGEST).await?.and_then(|(bytes, written)| {
            let statement = serde_json::from_slice(&bytes).ok().filter(|it| Key::of(it) == *key)?;
            Some(Stored { statement, written })
        }))
    }

    pub(crate) async fn put_statement(&self, statement: &Statement) -> Result<(), Error> {
        let json = serde_json::to_vec(statement).map_err(|error| Error::new(Problem::Local, error))?;
        self.put(&Key::of(statement), json.into(), "application/json").await
    }
}

fn renewal(
    own: Option<&Statement>,
    stored: Option<Stored>,
    denied: Option<SystemTime>,
    now: SystemTime,
) -> Option<Statement> {
    let Some(Stored { statement: stored, written }) = stored else { return own.cloned() };
    let tells_use = !matches!(stored.topic, Topic::Blob(_));
    let is_due = tells_use && now.duration_since(written).is_ok_and(|age| age >= RENEW_AFTER);
    // Readers disregard a date in the future, so it must not keep a true one out.
    let is_newer = |own: &Statement| own.at > stored.at || stored.at > now;
    let is_better = |own: &&Statement| match own.said == stored.said {
        _ if own.is_second_hand => false,
        // That a credential opens an image does not say that it needs one.
        true if own.to != stored.to => own.to > stored.to,
        true => {
            let ends_denial = denied.is_some_and(|denied| stored.at <= denied && denied < own.at);
            is_newer(own) && (is_due || ends_denial || stored.is_second_hand || stored.at > now)
        }
        false => is_newer(own),
    };
    own.filter(is_better).cloned().or(is_due.then_some(stored))
}

fn is_news(denial: &Statement, confirmation: &Statement, earlier: Option<&Statement>) -> bool {
    let adds_to = |earlier: &Statement| match (&earlier.said, &denial.said) {
        // A policy's block outlasts a deletion.
        (Said::Refused, Said::Missing) => false,
        (before, now) => before != now || earlier.to != denial.to,
    };
    // What a stranger is told says nothing of private content, and must not replace what a reader was told.
    let is_relevant = denial.to != SeenBy::Anyone || confirmation.to == SeenBy::Anyone;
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

    fn said(said: Said, at: u64) -> Statement {
        let topic = Topic::Tag { tag: "v1".parse().unwrap(), accept: 15 };
        let name = "registry.example/app".parse().unwrap();
        Statement { name, topic, said, to: SeenBy::Anyone, at: minute(at), is_second_hand: false }
    }

    fn means(content: &str, at: u64) -> Statement {
        said(
            Said::Means { digest: Digest::sha256(content.as_bytes()), media_type: String::new(), size: 1 },
            at,
        )
    }

    /// At minute 100, with the stored statement written at its own date.
    fn renew(own: &Statement, stored: &Statement, denied: Option<u64>) -> Option<Statement> {
        let stored = Stored { statement: stored.clone(), written: stored.at };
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
    fn a_weaker_statement_renews_the_stored_one_and_does_not_replace_it() {
        let stored = means("a", 10);
        let second_hand = Statement { is_second_hand: true, ..means("b", 99) };
        for own in [means("b", 5), second_hand, Statement { to: SeenBy::Credential, ..means("a", 99) }] {
            assert_eq!(renew(&own, &stored, None), Some(stored.clone()), "{own:?}");
        }
    }

    #[test]
    fn a_denial_is_recorded_once_and_a_block_outlasts_a_deletion() {
        let (confirmed, missing, refused) =
            (means("a", 10), said(Said::Missing, 20), said(Said::Refused, 20));
        assert!(is_news(&missing, &confirmed, None) && is_news(&refused, &confirmed, Some(&missing)));
        assert!(
            !is_news(&missing, &confirmed, Some(&missing)) && !is_news(&missing, &confirmed, Some(&refused))
        );
        assert!(is_news(&missing, &confirmed, Some(&said(Said::Refused, 5))));
        assert!(!is_news(&missing, &means("a", 30), None));
    }

    #[test]
    fn a_denial_to_a_stranger_is_no_news_about_a_private_image() {
        let private = |statement| Statement { to: SeenBy::Credential, ..statement };
        let (confirmed, missing) = (private(means("a", 10)), said(Said::Missing, 20));
        assert!(!is_news(&missing, &confirmed, None) && is_news(&private(missing), &confirmed, None));
    }
}
