use std::{fs, io::Write};

use nearpull_admin::{PullNote, Puller, StepKind};
use nearpull_cache::{Error, ManifestAnswer};
use nearpull_oci::{Digest, Manifest, Reference};
use serde_json::json;
use tokio::time::advance;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const TOOL: Client = Client { puller: Puller::Node, is_runtime: false };

struct Scene(Arc<Table>, Client);

fn name() -> Name {
    "registry.test/app".parse().unwrap()
}

/// Each blob is named by a letter, and is 100 bytes long. The first is the config.
fn manifest(blobs: &str) -> Arc<Manifest> {
    let blobs: Vec<_> =
        blobs.bytes().map(|it| json!({"digest": Digest::sha256(&[it]), "size": 100})).collect();
    let text = json!({"schemaVersion": 2, "config": blobs[0], "layers": blobs[1..]}).to_string();
    Arc::new(Manifest::new(text.into(), None, None).unwrap())
}

impl Scene {
    fn new(client: Client) -> Self {
        Self(Arc::new(Table::new(Arc::default(), "test")), client)
    }

    fn ask_for_tag(&self, tag: &str) -> Entry {
        let reference: Reference = tag.parse().unwrap();
        Entry::new(
            &self.0,
            self.1,
            &name(),
            RequestKind::Manifest { reference: &reference, with_body: false },
        )
    }

    fn resolve(&self, tag: &str, blobs: &str) {
        let manifest = manifest(blobs);
        let (digest, media_type) = (manifest.digest().clone(), String::new());
        let answer =
            ManifestAnswer { outcome: Outcome::Hit, digest, media_type, size: 1, manifest: Some(manifest) };
        self.ask_for_tag(tag).note_manifest(&answer, false);
    }

    fn open(&self, blob: u8, is_whole: bool, bytes: u64) -> Entry {
        let mut entry = Entry::new(
            &self.0,
            self.1,
            &name(),
            RequestKind::Blob { digest: &Digest::sha256(&[blob]), is_whole },
        );
        entry.note_answer(Outcome::Hit, Some(100));
        entry.note_bytes(bytes);
        entry
    }

    fn read(&self, blobs: &str) {
        blobs.bytes().for_each(|blob| drop(self.open(blob, true, 100)));
    }

    fn tell(&self, has_arrived: bool) {
        self.tell_with(has_arrived, None);
    }

    fn tell_with(&self, has_arrived: bool, runtime_started: Option<f64>) {
        let (pods, bound) = (vec!["shop/web".parse().unwrap()], BTreeMap::new());
        let notes = vec![PullNote { number: 0, name: name(), pods, bound, has_arrived }];
        self.0.annotate(PullNotes { sees_runtime: true, runtime_started, notes });
    }

    async fn ended_after(&self, seconds: u32) -> Vec<PullRecord> {
        advance(seconds * SECOND).await;
        self.0.take_ended(Ending::IfOver)
    }
}

fn outline(pulls: &[PullRecord]) -> Vec<String> {
    let line = |it: &PullRecord| {
        format!(
            "{} {} {} had {}",
            it.tag.clone().unwrap(),
            it.result.as_str(),
            it.bytes.cache,
            it.layers_present
        )
    };
    pulls.iter().map(line).collect()
}

#[tokio::test(start_paused = true)]
async fn two_tags_of_one_repository_that_are_pulled_at_once_are_told_apart() {
    let scene = Scene::new(Client::RUNTIME);
    scene.resolve("1", "Aabc");
    scene.resolve("2", "Babde");
    scene.read("BAadbce");
    assert_eq!(outline(&scene.ended_after(1).await), ["1 complete 200 had 2", "2 complete 500 had 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_pull_that_waits_in_the_runtime_stays_one_pull() {
    let scene = Scene::new(Client::RUNTIME);
    scene.resolve("1", "Aab");
    scene.read("A");
    assert_eq!(scene.ended_after(20).await, []);
    let layer = scene.open(b'b', true, 100);
    assert_eq!(scene.ended_after(600).await, []);
    drop(layer);

    let pulls = scene.ended_after(1).await;
    assert_eq!(outline(&pulls), ["1 complete 200 had 1"]);
    let time = &pulls[0].time;
    assert_eq!((pulls[0].seconds, time[&Phase::Waiting], time[&Phase::Download]), (620.0, 20.0, 600.0));
}

#[tokio::test(start_paused = true)]
async fn a_cut_layer_interrupts_the_pull_unless_it_is_resumed() {
    let scene = Scene::new(Client::RUNTIME);
    for (tag, rest) in [("resumed", Some(60)), ("cut", None)] {
        scene.resolve(tag, "Aa");
        drop(scene.open(b'a', true, 40));
        drop(rest.map(|bytes| scene.open(b'a', false, bytes)));
    }
    assert_eq!(
        outline(&scene.ended_after(30).await),
        ["resumed complete 100 had 0", "cut interrupted 40 had 0"]
    );
}

#[tokio::test(start_paused = true)]
async fn with_an_agent_a_pull_lasts_until_the_runtime_has_the_image() {
    let scene = Scene::new(Client::RUNTIME);
    scene.resolve("1", "Aa");
    scene.read("Aa");
    scene.tell(false);
    assert_eq!(scene.ended_after(7).await, []);
    assert_eq!(scene.0.records()[0].result, PullResult::Running);
    scene.tell(true);

    let pull = scene.ended_after(0).await.remove(0);
    assert_eq!((pull.seconds, pull.time[&Phase::Unpacking]), (7.0, 7.0));
    assert_eq!((pull.steps[3].kind, pull.pods.len()), (StepKind::Runtime, 1));
}

#[tokio::test(start_paused = true)]
async fn a_pull_that_the_runtime_was_not_seen_to_finish_is_not_complete() {
    for cause in ["restarted", "another pull", "did not report", "last layer"] {
        let scene = Scene::new(Client::RUNTIME);
        scene.resolve("1", "Aab");
        scene.read(if cause == "last layer" { "Aa" } else { "Aab" });
        advance(20 * SECOND).await;
        match cause {
            "restarted" => scene.tell_with(true, Some(unix_time() + 10.0)),
            "another pull" => {
                scene.resolve("1", "Aab");
                scene.tell(true);
            }
            "did not report" => scene.tell(false),
            _ => {}
        }

        let pull = scene.ended_after(10).await.remove(0);
        assert_eq!((pull.result, pull.seconds), (PullResult::Unconfirmed, 0.0), "{cause}");
        assert!(pull.cause.unwrap().contains(cause));
    }
}

#[tokio::test(start_paused = true)]
async fn the_kubelets_next_try_is_not_taken_for_the_rest_of_a_cut_pull() {
    let scene = Scene::new(Client::RUNTIME);
    scene.resolve("1", "Aa");
    drop(scene.open(b'a', true, 40));
    advance(20 * SECOND).await;
    let known = ManifestAnswer {
        outcome: Outcome::Hit,
        digest: manifest("Aa").digest().clone(),
        media_type: String::new(),
        size: 1,
        manifest: None,
    };
    scene.ask_for_tag("1").note_manifest(&known, false);
    scene.read("a");
    assert_eq!(outline(&scene.ended_after(30).await), ["1 interrupted 40 had 0", "1 complete 100 had 0"]);
}

#[tokio::test(start_paused = true)]
async fn what_a_kill_leaves_on_record_keeps_up_with_the_pull() {
    let scene = Scene::new(Client::RUNTIME);
    scene.resolve("1", "Aa");
    let _layer = scene.open(b'a', true, 10);
    let mut saved = Vec::new();
    for _ in 0..20 {
        advance(SECOND).await;
        saved.extend(scene.0.take_progress().iter().map(|it| (it.result.as_str(), it.seconds)));
    }
    assert_eq!(saved, [1.0, 3.0, 6.0, 12.0].map(|seconds| ("interrupted", seconds)));
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_goes_away_is_not_waited_for() {
    let scene = Scene::new(Client::RUNTIME);
    scene.resolve("1", "Aa");
    scene.read("Aa");
    scene.tell(false);
    assert_eq!(scene.ended_after(15).await[0].seconds, 0.0);
}

#[tokio::test(start_paused = true)]
async fn an_error_fails_a_pull_only_if_no_retry_makes_up_for_it() {
    let scene = Scene::new(TOOL);
    for tag in ["retried", "failed"] {
        scene.ask_for_tag(tag).note_failure(&Error::broken("down"));
    }
    scene.resolve("retried", "Aa");
    scene.read("A");

    let pulls = scene.ended_after(30).await;
    assert_eq!(outline(&pulls), ["retried checked 100 had 0", "failed failed 0 had 0"]);
    assert_eq!(pulls[1].cause.as_deref(), Some("down"));
}

#[tokio::test(start_paused = true)]
async fn a_flood_from_pods_is_bounded_and_displaces_no_pull_of_the_runtime() {
    let runtime = Scene::new(Client::RUNTIME);
    let pods = Scene(runtime.0.clone(), Client { puller: Puller::Pod, is_runtime: false });
    runtime.resolve("1", "Aa");
    (0..2000).for_each(|tag| pods.resolve(&tag.to_string(), "Aa"));
    runtime.read("Aa");

    let pulls = runtime.ended_after(30).await;
    assert!(pulls.len() < 700, "{}", pulls.len());
    assert_eq!(pulls.iter().filter(|pull| pull.result == PullResult::Complete).count(), 1);
}

#[test]
fn writers_that_share_the_files_lose_nothing_and_the_files_stay_bounded() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, now) = (dir.path(), 1_700_000_000);
    let save = |id: String| {
        let record = PullRecord::new(id, name(), 0.0, PullResult::Failed);
        let mut news = PullTimeline::default();
        news.at(now).failed = 1;
        let records = [PullRecord { cause: Some("x".repeat(50_000)), ..record }];
        while files::save(dir, &records, &news, now)
            .is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
        {}
    };
    std::thread::scope(|scope| {
        for writer in ["old", "new"] {
            scope.spawn(move || (0..40).for_each(|number| save(format!("{writer}-{number}"))));
        }
    });
    fs::File::options()
        .append(true)
        .open(dir.join("pulls.jsonl"))
        .unwrap()
        .write_all(b"\n{\"id\":\"to")
        .unwrap();
    save("after the torn line".into());

    assert_eq!(files::read_totals(dir).unwrap().periods(now).all.failed, 81);
    let ids: Vec<_> = files::read_records(dir).map(|record| record.id).collect();
    assert!((21..=42).contains(&ids.len()), "{ids:?}");
    assert_eq!(ids.last().unwrap(), "after the torn line");
}
