//! The child process: it takes one task from its parent, confines itself, and reports until the task is done.

mod confine;
mod seccomp;

use std::{
    fs::{File, OpenOptions},
    io::{self, BufRead, BufReader, Cursor, Read, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{RecvTimeoutError, sync_channel},
    },
    thread,
    time::Duration,
};

use nearpull_oci::Digest;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use self::seccomp::Access;
use crate::{
    Format, Reason,
    counters::Counters,
    declined::{Attempt, Result},
    directory,
    notes::{Notes, Recorder, TarSplit},
    pipeline,
    protocol::{self, Extract, JOURNAL, Message, RECIPE, Request, Rules, TAR_SPLIT, Task},
    rebuild,
};

/// A report that cannot be sent also tells the child that its parent has died.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// The whole life of the process that an [`Extractor`](crate::Extractor) starts.
pub fn run_child() -> ! {
    confine::close_other_descriptors();
    let reported = Parent::connect().and_then(|parent| {
        let outcome = serve(&parent).unwrap_or_else(Message::Declined);
        parent.send(&outcome)?;
        // The parent reads this process's peak memory, and then ends it.
        parent.receive()
    });
    std::process::exit(reported.is_err().into())
}

struct Parent {
    input: Mutex<BufReader<File>>,
    output: Mutex<File>,
}

impl Parent {
    fn connect() -> io::Result<Arc<Self>> {
        let socket = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        Ok(Arc::new(Self { input: BufReader::new(socket.try_clone()?).into(), output: socket.into() }))
    }

    fn send(&self, message: &Message) -> io::Result<()> {
        protocol::send(&*self.output.lock(), message)
    }

    fn receive(&self) -> io::Result<String> {
        self.input.lock().by_ref().lines().next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
    }

    fn reserve(&self, bytes: u64) -> Result<()> {
        self.send(&Message::Reserve(bytes))
            .and_then(|()| self.receive())
            .or_cannot("ask for memory")
            .map(drop)
    }
}

fn serve(parent: &Arc<Parent>) -> Result<Message> {
    let request = parent.receive().or_cannot("read the task")?;
    let Request { root, task } = serde_json::from_str(&request).or_cannot("understand the task")?;
    let access = if matches!(task, Task::Rebuild(_)) { Access::Read } else { Access::Create };
    let (counters, directory) = (Arc::new(Counters::default()), open_directory(&root)?);
    let work = prepare(task, &root, parent.clone(), counters.clone())?;
    // The parent's async runtime may have left the stream non-blocking.
    rustix::io::ioctl_fionbio(io::stdin(), false).or_cannot("prepare the stream")?;
    schedule_as_batch();
    confine::enter(directory.as_fd(), access)?;

    let (sender, outcome) = sync_channel(1);
    thread::Builder::new()
        .spawn(move || sender.send(work(directory.as_fd())).is_ok())
        .or_cannot("start a thread")?;
    loop {
        match outcome.recv_timeout(REPORT_INTERVAL) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => {
                parent.send(&Message::Progress(counters.progress())).or_cannot("report progress")?;
            }
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Reason::Failed.because("a thread of the extractor died"));
            }
        }
    }
}

/// A task that needs nothing more from outside the layer's directory.
type Work = Box<dyn FnOnce(BorrowedFd<'_>) -> Result<Message> + Send>;

fn prepare(task: Task, root: &Path, parent: Arc<Parent>, counters: Arc<Counters>) -> Result<Work> {
    let beside_root = |name| {
        let file = OpenOptions::new().read(true).append(true).create(true).open(root.with_file_name(name));
        file.or_cannot(format_args!("open the layer's {name} file"))
    };
    Ok(match task {
        Task::Check => {
            confine::require_all_capabilities()?;
            Box::new(|root| directory::check(root).map(|()| Message::Done))
        }
        Task::Inherit(lower) => {
            let (journal, lower) = (beside_root(JOURNAL)?, open_directories(&lower)?);
            Box::new(move |root| {
                directory::inherit(root, &journal, &lower, &counters).map(|()| Message::Done)
            })
        }
        Task::Extract(job) => {
            let journal = beside_root(JOURNAL)?;
            let recipe = job.writes_recipe.then(|| beside_root(RECIPE)).transpose()?;
            let tar_split =
                (job.rules == Rules::ContainersStorage).then(|| beside_root(TAR_SPLIT)).transpose()?;
            Box::new(move |root| {
                let notes = Notes {
                    recipe: recipe.map(|file| Recorder::new(file, job.size)),
                    tar_split: tar_split.map(TarSplit::new),
                };
                let (stream, reserve) = (Stream { copies: job.copies }, |bytes| parent.reserve(bytes));
                pipeline::extract(job, stream, root, (&journal, notes), &counters, reserve)
                    .map(Message::Extracted)
            })
        }
        Task::Rebuild(task) => {
            let own = |stream: BorrowedFd<'_>| {
                stream.try_clone_to_owned().map(File::from).or_cannot("take a stream")
            };
            let (recipe, out) = (own(io::stdin().as_fd())?, own(io::stderr().as_fd())?);
            Box::new(move |root| {
                rebuild::rebuild(task, root, &recipe, &out, &counters).map(|()| Message::Done)
            })
        }
    })
}

/// A thread that wakes then waits for its turn instead of interrupting another. That leaves the busiest stage on
/// its core, and disturbs the node's pods less. The share of the processor stays the same.
#[allow(unsafe_code, reason = "sched_setscheduler has no safe form")]
fn schedule_as_batch() {
    // SAFETY: the call only reads the parameters, which outlive it. If it fails, nothing has changed.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 }) };
}

/// Standard input without the standard library's buffer, which would read past the layer's end.
struct Stream {
    copies: bool,
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = rustix::io::read(io::stdin(), &mut *buffer)?;
        // A copy that is short fails its digest, and costs the layer nothing.
        self.copies = self.copies && io::stderr().write_all(&buffer[..length]).is_ok();
        Ok(length)
    }
}

fn open_directory(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .or_cannot(format_args!("open {}", path.display()))
}

fn open_directories(paths: &[PathBuf]) -> Result<Vec<OwnedFd>> {
    paths.iter().map(|path| open_directory(path)).collect()
}

/// Does all of the child's work on the calling thread, without confinement, so that a fuzzer can watch it.
/// It changes the process's working directory.
pub fn unpack_unconfined(layer: &[u8], root: &Path, lower: &[PathBuf]) -> Result<Digest> {
    let (size, rules) = (layer.len() as u64, Rules::Containerd { base: lower.is_empty() });
    let job = Extract {
        size,
        format: Format::Detect,
        rules,
        min_free: 0,
        threads: 1,
        creates_files: true,
        copies: false,
        writes_recipe: false,
        keeps_pace_with_disk: false,
    };
    let (root, counters) = (open_directory(root)?, Arc::default());
    let journal = tempfile::tempfile().or_cannot("create the list of directories")?;
    let summary = pipeline::extract(
        job,
        Cursor::new(layer.to_vec()),
        root.as_fd(),
        (&journal, Notes::default()),
        &counters,
        |_| Ok(()),
    )?;
    directory::inherit(root.as_fd(), &journal, &open_directories(lower)?, &counters)?;
    Ok(summary.diff_id)
}
