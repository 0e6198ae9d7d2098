//! Keeps a wrong password from being tried so often that its account gets locked. A changed one is tried at once.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use nearpull_oci::{Digest, Repository};
use tokio::sync::{Mutex, MutexGuard};

use crate::{ExpiringMap, Login};

const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);
const PAUSES: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times();
/// A login that has worked is refused for repositories that it may not read, too.
const REFUSALS_OF_A_GOOD_LOGIN: usize = 2;
const REMEMBERED_FOR: Duration = Duration::from_secs(24 * 3600);
const REMEMBERED: usize = 256;

/// It knows logins by their fingerprints, and so keeps none in memory.
pub struct Lockout {
    records: ExpiringMap<Digest, Record>,
    /// The logins that are being left alone: for one repository, or for all.
    pauses: ExpiringMap<(Digest, Option<Repository>), ()>,
    /// Held while a login that has not yet worked is tried, so that a burst of pulls makes one attempt.
    trial: Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Record {
    has_worked: bool,
    refusals: usize,
}

/// Permission to present a login.
pub struct LoginAttempt<'a> {
    lockout: &'a Lockout,
    login: Digest,
    repository: &'a Repository,
    _trial: Option<MutexGuard<'a, ()>>,
}

impl Lockout {
    pub fn new() -> Self {
        Self {
            records: ExpiringMap::new(REMEMBERED),
            pauses: ExpiringMap::new(REMEMBERED),
            trial: Mutex::default(),
        }
    }

    /// How much longer this login is being left alone.
    fn pause(&self, login: &Digest, repository: &Repository) -> Option<Duration> {
        let left = |scope| self.pauses.get_with_time_left(&(login.clone(), scope)).map(|((), left)| left);
        left(None).max(left(Some(repository.clone())))
    }

    pub async fn attempt<'a>(
        &'a self,
        login: &Login,
        repository: &'a Repository,
    ) -> Result<LoginAttempt<'a>, Duration> {
        let login = login.fingerprint();
        let is_good = || matches!(self.records.get(&login), Some(Record { has_worked: true, refusals: 0 }));
        let trial = if is_good() { None } else { Some(self.trial.lock().await) };
        match self.pause(&login, repository) {
            Some(pause) => Err(pause),
            None => Ok(LoginAttempt {
                lockout: self,
                login: login.clone(),
                repository,
                _trial: trial.filter(|_| !is_good()),
            }),
        }
    }
}

impl LoginAttempt<'_> {
    pub fn accepted(self) {
        self.lockout.records.insert(
            self.login.clone(),
            Record { has_worked: true, refusals: 0 },
            REMEMBERED_FOR,
        );
    }

    pub fn refused(self, was_403: bool) {
        let Lockout { records, pauses, .. } = self.lockout;
        let record = records.get(&self.login).unwrap_or_default();
        // A 403 is about the repository, as ECR sends it for one that the login's policy leaves out.
        if was_403 {
            if !record.has_worked {
                pauses.insert((self.login.clone(), Some(self.repository.clone())), (), FIRST_PAUSE);
            }
            return;
        }
        let spared = if record.has_worked { REFUSALS_OF_A_GOOD_LOGIN } else { 0 };
        if let Some(pause) =
            record.refusals.checked_sub(spared).and_then(|earlier| PAUSES.build().nth(earlier))
        {
            pauses.insert((self.login.clone(), None), (), pause);
        }
        records.insert(
            self.login.clone(),
            Record { refusals: record.refusals + 1, ..record },
            REMEMBERED_FOR,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(password: &str) -> Login {
        Login::Password { username: "robot".into(), password: password.into() }
    }

    fn repository(name: &str) -> Repository {
        name.parse().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_wrong_password_waits_longer_each_time_and_a_new_one_does_not() {
        let (lockout, wrong, app) = (Lockout::new(), login("wrong"), repository("app"));
        for seconds in [30, 60, 120, 240, 480, 900, 900] {
            lockout.attempt(&wrong, &app).await.unwrap().refused(false);
            assert_eq!(
                lockout.pause(&wrong.fingerprint(), &repository("other")),
                Some(Duration::from_secs(seconds))
            );
            assert!(lockout.attempt(&login("new"), &app).await.is_ok());
            tokio::time::advance(Duration::from_secs(seconds)).await;
        }
    }

    #[tokio::test]
    async fn one_closed_repository_does_not_stop_a_good_login() {
        let (lockout, login, app) = (Lockout::new(), login("right"), repository("app"));
        lockout.attempt(&login, &app).await.unwrap().accepted();
        for is_paused in [false, false, true] {
            lockout.attempt(&login, &app).await.unwrap().refused(false);
            assert_eq!(lockout.pause(&login.fingerprint(), &app).is_some(), is_paused);
        }
    }

    #[tokio::test]
    async fn a_403_pauses_a_new_login_for_that_repository_alone() {
        let (lockout, login, closed) = (Lockout::new(), login("right"), repository("closed"));
        lockout.attempt(&login, &closed).await.unwrap().refused(true);
        assert!(lockout.attempt(&login, &closed).await.is_err());
        assert!(lockout.attempt(&login, &repository("open")).await.is_ok());
    }
}
