//! The history on disk. Every call here blocks.
//!
//! The two processes of an upgrade share the files. Each takes the lock, appends its records, and adds its news to the
//! totals as it finds them, so neither overwrites the other. Readers take no lock.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
    time::Duration,
};

use nearpull_admin::{PullRecord, PullTimeline};

const LOCK: &str = "lock";
const TOTALS: &str = "totals.json";
const NEW_TOTALS: &str = "totals.new";
/// One record a line. A later line with the same id replaces an earlier one.
const RECORDS: &str = "pulls.jsonl";
const OLDER_RECORDS: &str = "pulls.1.jsonl";
/// At this size, the records become the older records.
const ROTATE_AT: u64 = 1 << 20;
/// Far more than nearpull writes to any of the files.
const LARGEST_FILE: u64 = 16 << 20;
const LOCK_TRIES: usize = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Returns the totals with `news` added.
pub fn save(dir: &Path, records: &[PullRecord], news: &PullTimeline, now: u64) -> io::Result<PullTimeline> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let _lock = lock(dir)?;
    if !records.is_empty() {
        append(dir, records)?;
    }
    let mut totals = read_totals(dir)?;
    totals.add(news, now);
    fs::write(dir.join(NEW_TOTALS), serde_json::to_vec(&totals)?)?;
    fs::rename(dir.join(NEW_TOTALS), dir.join(TOTALS))?;
    Ok(totals)
}

fn lock(dir: &Path) -> io::Result<File> {
    let file = File::options().create(true).append(true).open(dir.join(LOCK))?;
    for _ in 0..LOCK_TRIES {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        std::thread::sleep(LOCK_PAUSE);
    }
    Err(io::Error::new(ErrorKind::WouldBlock, "another process holds the lock"))
}

fn append(dir: &Path, records: &[PullRecord]) -> io::Result<()> {
    let path = dir.join(RECORDS);
    if fs::metadata(&path).is_ok_and(|file| file.len() >= ROTATE_AT) {
        fs::rename(&path, dir.join(OLDER_RECORDS))?;
    }
    // Each record begins with the line break, so that a line torn by a crash or a full disk costs no other.
    let mut lines = Vec::new();
    for record in records {
        lines.push(b'\n');
        serde_json::to_writer(&mut lines, record)?;
    }
    File::options().create(true).append(true).open(path)?.write_all(&lines)
}

/// Totals that are missing or damaged begin again at zero.
pub fn read_totals(dir: &Path) -> io::Result<PullTimeline> {
    let mut bytes = Vec::new();
    match File::open(dir.join(TOTALS)) {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        file => file?.take(LARGEST_FILE).read_to_end(&mut bytes)?,
    };
    Ok(serde_json::from_slice(&bytes).unwrap_or_default())
}

/// In the order in which they were written. Damaged lines are passed over.
pub fn read_records(dir: &Path) -> impl Iterator<Item = PullRecord> + use<> {
    // The newer is opened first: a rotation in between then shows it twice, and not never.
    let [newer, older] = [RECORDS, OLDER_RECORDS].map(|name| File::open(dir.join(name)));
    let files = [older, newer].into_iter().flatten();
    let lines =
        files.flat_map(|file| BufReader::new(file.take(LARGEST_FILE)).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}
