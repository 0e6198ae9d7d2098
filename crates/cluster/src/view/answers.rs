//! The guard's answers, each folded from those of the nodes.

use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use nearpull_admin::{
    CachedImage, Finding, ImageFilter, PullQuery, PullRecord,
    inspect::{self, Attention, BucketListing, BucketRequest, DoctorRequest, Summary, SummaryRequest},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    Findings,
    holdings::Holdings,
    inventory::{Member, VERSION, other_version},
    nodes::{Nodes, Survey},
    report::*,
    totals::RunningTotals,
};

pub struct Answers {
    pub nodes: Nodes,
    pub running_totals: Mutex<RunningTotals>,
}

impl Answers {
    pub fn new(nodes: Nodes) -> Self {
        Self { nodes, running_totals: Mutex::new(RunningTotals::new(now())) }
    }

    pub async fn status(&self, time_limit: Duration) -> Result<ClusterStatus, String> {
        let members = self.nodes.members().await?;
        let survey = match self.nodes.survey(time_limit).await {
            Ok(survey) => survey,
            Err(why) => return Ok(ClusterStatus::limited(&members, why)),
        };
        let known = |name: &str| self.running_totals.lock().of_node(name, now());
        let mut questions = Vec::new();
        for member in &members {
            questions.push((member, SummaryRequest { known: known(&member.name).map(|pulls| pulls.all) }));
        }
        let (mut answers, mut nodes) =
            (survey.ask_each::<_, Summary>(inspect::SUMMARY, questions), Vec::new());
        while let Some((member, answer)) = answers.next().await {
            let status = match answer {
                Err(why) => member.status(Some(why)),
                Ok(Summary { version, cached, mut attention, pulls }) => {
                    if let Some(pulls) = pulls {
                        self.running_totals.lock().record(member, pulls, now());
                    }
                    attention.extend(other_version(&version));
                    let (name, version, cached) = (member.name.clone(), Some(version), Some(cached));
                    NodeStatus { name, answered: true, version, attention, cached, last_day: None }
                }
            };
            nodes.push(NodeStatus { last_day: known(&member.name).map(|pulls| pulls.day), ..status });
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let mut running_totals = self.running_totals.lock();
        running_totals.set_members(&members, now());
        Ok(ClusterStatus {
            version: VERSION.into(),
            limited: None,
            totals: Some(running_totals.totals(now())),
            nodes,
        })
    }

    pub async fn doctor(&self, time_limit: Duration) -> Result<ClusterFindings, String> {
        let (members, survey) = self.prepare(time_limit).await?;
        let question = DoctorRequest { registry_timeout_ms: (time_limit / 2).as_millis() as u64 };
        let mut answers = survey.ask_each::<_, Vec<Finding>>(inspect::DOCTOR, to_all(&members, question));
        let mut findings = Findings::default();
        while let Some((member, answer)) = answers.next().await {
            match answer {
                Ok(found) => found.into_iter().for_each(|finding| findings.add(&member.name, finding)),
                Err(why) => {
                    let attention = member.status(Some(why)).attention;
                    attention.into_iter().for_each(|it| findings.add_attention(&member.name, it));
                }
            }
        }
        Ok(ClusterFindings { node_count: members.len(), findings: findings.finish() })
    }

    /// The first node to answer is also asked about the bucket, for which the guard has no credentials.
    pub async fn images(
        &self,
        time_limit: Duration,
        filter: Option<ImageFilter>,
    ) -> Result<ClusterImages, String> {
        let (members, survey) = self.prepare(time_limit).await?;
        let (first, answered) = oneshot::channel();
        let of_nodes = async {
            let (mut holdings, mut first) = (Holdings::default(), Some(first));
            let mut answers =
                survey.ask_each::<_, Vec<CachedImage>>(inspect::IMAGES, to_all(&members, &filter));
            while let Some((member, answer)) = answers.next().await {
                if let Some(cached) = unless_missing(member, answer, &mut holdings.report.unanswered) {
                    holdings.add_node(&member.name, cached);
                    let _ = first.take().map(|first| first.send(member));
                }
            }
            holdings
        };
        let of_bucket = async {
            let (name, timeout_ms) =
                (filter.as_ref().map(|it| it.name.clone()), (time_limit / 4 * 3).as_millis() as u64);
            let question = [(answered.await.ok()?, BucketRequest { name, timeout_ms })];
            let (member, listing) = survey.ask_each(inspect::BUCKET, question).next().await?;
            listing.unwrap_or_else(|why| {
                let problem = Some(format!("{} was asked about it, and: {}", member.name, why.detail));
                Some(BucketListing { problem, ..BucketListing::default() })
            })
        };
        let (mut holdings, listing) = tokio::join!(of_nodes, of_bucket);
        listing.into_iter().for_each(|listing| holdings.add_bucket(listing, filter.as_ref()));
        Ok(holdings.finish())
    }

    /// Records are large, so the nodes first say when their pulls started, and only the latest are then fetched.
    pub async fn pulls(&self, time_limit: Duration, query: PullQuery) -> Result<ClusterPulls, String> {
        let (members, survey) = self.prepare(time_limit).await?;
        let limit = query.limit.unwrap_or(MOST_PULLS).min(MOST_PULLS);
        let at_most = |limit| PullQuery { limit: Some(limit), ..query.clone() };
        let mut answers =
            survey.ask_each::<_, Vec<f64>>(inspect::PULL_TIMES, to_all(&members, at_most(limit)));
        let (mut report, mut latest) = (ClusterPulls::default(), Vec::new());
        while let Some((member, answer)) = answers.next().await {
            let times = unless_missing(member, answer, &mut report.unanswered);
            latest.extend(times.into_iter().flatten().map(|started| (started, member)));
            latest.sort_by(|a, b| b.0.total_cmp(&a.0));
            latest.truncate(limit);
        }

        latest.sort_by(|a, b| a.1.name.cmp(&b.1.name));
        let mut questions = Vec::new();
        for own in latest.chunk_by(|a, b| a.1.name == b.1.name) {
            questions.extend(own.first().map(|first| (first.1, at_most(own.len()))));
        }
        let mut answers = survey.ask_each::<_, Vec<PullRecord>>(inspect::PULLS, questions);
        while let Some((member, answer)) = answers.next().await {
            let records = unless_missing(member, answer, &mut report.unanswered).into_iter().flatten();
            report.pulls.extend(records.map(|pull| NodePull { node: member.name.clone(), pull }));
        }
        report.pulls.sort_by(|a, b| a.pull.started.total_cmp(&b.pull.started));
        Ok(report)
    }

    async fn prepare(&self, time_limit: Duration) -> Result<(Vec<Member>, Survey), String> {
        Ok((self.nodes.members().await?, self.nodes.survey(time_limit).await?))
    }
}

impl ClusterStatus {
    /// What the API server knows, when the nodes cannot be asked.
    pub(super) fn limited(members: &[Member], why: String) -> Self {
        let nodes = members.iter().map(|member| member.status(None)).collect();
        Self { version: VERSION.into(), limited: Some(why), totals: None, nodes }
    }
}

fn to_all<Q: Clone>(members: &[Member], question: Q) -> Vec<(&Member, Q)> {
    members.iter().map(|member| (member, question.clone())).collect()
}

fn unless_missing<T>(
    member: &Member,
    answer: Result<T, Attention>,
    missing: &mut Vec<Unanswered>,
) -> Option<T> {
    let place = missing.partition_point(|other| other.name < member.name);
    answer.map_err(|why| missing.insert(place, Unanswered { name: member.name.clone(), why })).ok()
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
