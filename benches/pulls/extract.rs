//! The extractor alone, from layers in the page cache to a new ext4 file system, beside the least that it could cost.

use std::{
    collections::HashMap,
    fmt::{self, Display},
    fs::{self, File},
    io::Read,
    path::Path,
    process::{Command, Stdio},
};

use futures_util::future::join_all;
use nearpull_layer::{Extractor, Format, Job, Report, Settings};
use nearpull_testkit::{Blob, Compression, GIB, MIB};

use crate::{
    Bench,
    images::{self, RealImage, StoredLayer},
    machine::{self, mib},
    table::{Table, seconds},
};

struct Subject {
    name: String,
    layers: Vec<StoredLayer>,
}

impl Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

struct Run {
    seconds: f64,
    busy_percent: f64,
    reports: Vec<Report>,
}

impl Run {
    /// All layers at once, with the default number of threads.
    fn of(bench: &Bench, subject: &Subject) -> Self {
        let disk = bench.sandbox.disk(8 * GIB);
        let extractor =
            Extractor::new(Settings { program: bench.options.nearpull.clone(), ..Settings::default() });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        machine::reclaim_memory(3 * GIB);
        let (idle, mut layers) = (machine::idle_seconds(), Vec::new());
        let extractions = subject.layers.iter().map(|layer| async {
            let job = job(layer, disk.path());
            let slot = extractor.permit(job.size).await;
            slot.start(job, File::open(&layer.path).unwrap()).unwrap().wait().await.unwrap()
        });
        let seconds = seconds(|| layers = runtime.block_on(join_all(extractions)));
        let cores = std::thread::available_parallelism().unwrap().get() as f64;
        let busy_percent = 100.0 * (1.0 - (machine::idle_seconds() - idle) / cores / seconds);
        Self { seconds, busy_percent, reports: layers.iter().map(|layer| layer.report().clone()).collect() }
    }

    fn sum(&self, value: impl Fn(&Report) -> f64) -> f64 {
        self.reports.iter().map(value).sum()
    }

    fn cpu(&self) -> [f64; 3] {
        [
            self.sum(|report| report.cpu.inflate.as_secs_f64()),
            self.sum(|report| report.cpu.hash.as_secs_f64()),
            self.sum(|report| report.cpu.create.as_secs_f64()),
        ]
    }

    fn sizes(&self) -> [f64; 2] {
        [self.sum(|report| mib(report.unpacked)).round(), self.sum(|report| report.entries as f64)]
    }

    fn largest_process(&self) -> f64 {
        mib(self.reports.iter().map(|report| report.peak_memory).max().unwrap())
    }
}

fn job(layer: &StoredLayer, staging: &Path) -> Job {
    Job {
        staging: staging.into(),
        size: layer.path.metadata().unwrap().len(),
        diff_id: layer.diff_id.parse().unwrap(),
        format: Format::Detect,
        rules: nearpull_layer::Rules::Containerd { base: false },
        min_free: 0,
    }
}

pub fn cost(bench: &Bench) -> Vec<Table> {
    let subjects = RealImage::ALL.map(|image| Subject { name: image.to_string(), layers: image.layers() });
    let columns = [
        "Seconds",
        "Cores busy, %",
        "CPU seconds",
        "Inflating",
        "Hashing",
        "Creating files",
        "Peak MiB of a process",
    ];
    let mut unpacked = HashMap::new();
    let extraction = bench.measure("Extracting alone", columns, &subjects, |subject| {
        let run = Run::of(bench, subject);
        let [inflate, hash, create] = run.cpu();
        unpacked.insert(subject.name.clone(), run.sizes());
        [run.seconds, run.busy_percent, inflate + hash + create, inflate, hash, create, run.largest_process()]
    });
    let sizes = subjects.each_ref().map(|Subject { name, layers }| {
        let compressed = mib(layers.iter().map(|layer| layer.path.metadata().unwrap().len()).sum());
        (name.as_str(), [layers.len() as f64, compressed, unpacked[name][0], unpacked[name][1]])
    });
    let images = Table::of("Image", ["Layers", "MiB compressed", "MiB unpacked", "Files"], &sizes);
    vec![images, extraction, floor(bench, &subjects[1].layers[1].path)]
}

pub fn scale(bench: &Bench) -> Vec<Table> {
    let subjects = [("1 copy", 1), ("10 copies", 10)]
        .map(|(name, count)| Subject { name: name.into(), layers: vec![images::copies(count)] });
    let columns = ["MiB unpacked", "Files", "Seconds", "CPU seconds", "Peak MiB"];
    vec![bench.measure("One layer of Python installations", columns, &subjects, |subject| {
        let run = Run::of(bench, subject);
        let [unpacked, files] = run.sizes();
        [unpacked, files, run.seconds, run.cpu().iter().sum(), run.largest_process()]
    })]
}

/// Each step runs alone on one thread, and waits for nothing, so its time is its processor time.
fn floor(bench: &Bench, layer: &Path) -> Table {
    const STEPS: [&str; 6] = [
        "Inflating with zlib-rs, as nearpull does",
        "Inflating with ISA-L's igzip",
        "Inflating with libdeflate",
        "SHA-256 of the compressed layer",
        "SHA-256 of the archive",
        "Creating the files with GNU tar, from the archive",
    ];
    let compressed = fs::read(layer).unwrap();
    let inflater = || Compression::Gzip.undo(&compressed);
    let mut archive = Vec::new();
    inflater().read_to_end(&mut archive).unwrap();
    let archive_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&archive_file, &archive).unwrap();
    let hash = |bytes: &[u8]| {
        let (copy, mut hashed) = (bytes.to_vec(), None);
        seconds(|| hashed = Some(Blob::of(copy)))
    };

    let programs = images::packages("inflaters");
    let libraries = programs.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let test_with = |program: &str| {
        let mut command = Command::new(programs.join("usr/bin").join(program));
        command.env("LD_LIBRARY_PATH", &libraries).arg("-dc").stdin(File::open(layer).unwrap());
        seconds(|| assert!(command.stdout(Stdio::null()).status().unwrap().success()))
    };
    bench.measure("The huge layer, one step at a time", ["CPU seconds"], &STEPS, |step| {
        [match STEPS.iter().position(|other| other == step).unwrap() {
            0 => seconds(|| {
                let (mut inflater, mut buffer) = (inflater(), vec![0; MIB as usize / 4]);
                while inflater.read(&mut buffer).unwrap() > 0 {}
            }),
            1 => test_with("igzip"),
            2 => {
                machine::reclaim_memory(2 * GIB);
                test_with("libdeflate-gzip")
            }
            3 => hash(&compressed),
            4 => hash(&archive),
            _ => {
                let disk = bench.sandbox.disk(8 * GIB);
                machine::reclaim_memory(2 * GIB);
                let mut tar = Command::new("tar");
                tar.arg("-xf").arg(archive_file.path()).arg("-C").arg(disk.path());
                seconds(|| assert!(tar.status().unwrap().success()))
            }
        }]
    })
}
