//! `doctor` agrees with `containerd config dump` on whether the hosts directory is read, and its fix makes it so.

use std::process::Command;

use nearpull_testkit::{
    Finish, Random, Setup,
    real::{Containerd, Sandbox},
};
use serde_json::Value;
use toml_edit::{DocumentMut, Item};

const GENERATED: usize = 40;
const HOSTS_DIR: &str = "/run/certs.d";
const SHORT: &str = "cri";
const CRI: &str = "io.containerd.grpc.v1.cri";
const IMAGES: &str = "io.containerd.cri.v1.images";
const NAMES: [&str; 2] = ["config.toml", "import.toml"];

/// The parts of one file that matter.
#[derive(Clone, Debug, Default)]
struct File {
    version: Option<u64>,
    disabled: Option<&'static str>,
    /// Each plug-in's table, with its one line.
    tables: Vec<(&'static str, &'static str)>,
}

const OURS: &str = "registry.config_path = '/run/certs.d'";
const MIRRORS: &str = "registry.mirrors.'docker.io'.endpoint = ['https://mirror.example']";
const UNRELATED: &str = "stats_collect_period = 5";

impl File {
    fn generate(random: &mut Random) -> Self {
        let lines = [OURS, OURS, OURS, OURS, MIRRORS, UNRELATED, "registry.config_path = ''"];
        let mut tables = Vec::new();
        for (name, odds) in [(SHORT, 6), (CRI, 2), (IMAGES, 3)] {
            if random.below(odds) == 0 {
                tables.push((name, lines[random.below(lines.len() as u64) as usize]));
            }
        }
        // containerd 2 picks one at random if a file has both names of the plug-in.
        if tables.len() > 1 && tables[1].0 == CRI {
            tables.remove(1);
        }
        let version = [None, None, Some(1), Some(2), Some(2), Some(2), Some(3)][random.below(7) as usize];
        Self { version, disabled: [SHORT, CRI].get(random.below(14) as usize).copied(), tables }
    }

    fn text(&self, imports: Option<&str>) -> String {
        let version = self.version.map(|version| format!("version = {version}\n"));
        let imports = imports.map(|name| format!("imports = [{name:?}]\n"));
        let disabled = self.disabled.map(|name| format!("disabled_plugins = [{name:?}]\n"));
        let tables = self.tables.iter().map(|(name, line)| format!("[plugins.{name:?}]\n{line}\n"));
        [version, imports, disabled].into_iter().flatten().chain(tables).collect()
    }
}

fn write(setup: &Setup, files: &[File]) {
    for (index, file) in files.iter().enumerate() {
        setup.write(NAMES[index], file.text((index + 1 < files.len()).then_some(NAMES[1])));
    }
}

/// Whether containerd loads the files and gives its CRI plug-in the hosts directory.
fn containerd_reads_hosts_dir(suite: &str, setup: &Setup) -> bool {
    let mut dump = Command::new(Containerd::programs_of(suite).join("containerd"));
    let output = dump.arg("--config").arg(setup.dir().join(NAMES[0])).args(["config", "dump"]).finish();
    let dump: DocumentMut = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    let is_2x = suite == "forky";
    let path = ["plugins", if is_2x { IMAGES } else { CRI }, "registry"];
    let Some(registry) = path.iter().try_fold(dump.as_item(), |item, key| item.get(key)) else {
        return false;
    };
    // 1.x leaves a disabled plug-in out of the dump. 2.x keeps the image settings, which then serve no kubelet.
    let is_disabled = is_2x && dump["disabled_plugins"].to_string().contains(CRI);
    let has_mirrors = registry.get("mirrors").and_then(Item::as_table_like).is_some_and(|it| !it.is_empty());
    registry.get("config_path").and_then(Item::as_str) == Some(HOSTS_DIR) && !has_mirrors && !is_disabled
}

/// The fix for what `doctor` finds wrong with the runtime, if anything.
fn doctors_fix(setup: &Setup) -> Option<String> {
    let output = setup.program().args(["doctor", "--json", "--config"]).arg(setup.config_file()).finish();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let failure = findings.iter().find(|it| it["check"] == "runtime" && it["level"] == "fail")?;
    failure["fix"].as_str().map(String::from)
}

/// Does what the fix says, as an operator would.
fn follow(fix: &str, files: &mut [File]) {
    let named = usize::from(fix.contains(NAMES[1]));
    for file in files.iter_mut() {
        file.disabled.take_if(|_| fix.contains("out of disabled_plugins"));
        file.tables.retain(|(_, line)| *line != MIRRORS || !fix.contains("delete the registry.mirrors"));
        if fix.contains("their full names") {
            file.disabled = file.disabled.map(|_| CRI);
            let has_full_name = file.tables.iter().any(|(name, _)| *name == CRI);
            file.tables.retain(|(name, _)| *name != SHORT || !has_full_name);
            file.tables.iter_mut().filter(|(name, _)| *name == SHORT).for_each(|table| table.0 = CRI);
        }
    }
    if fix.contains("`version = 2`") {
        files.iter_mut().for_each(|file| file.version = Some(2));
    }
    let plugin = if fix.contains(&format!("[plugins.{IMAGES:?}.registry]")) { IMAGES } else { CRI };
    // Setting a key leaves a table of mirrors in place.
    if !files[named].tables.contains(&(plugin, MIRRORS)) {
        files[named].tables.retain(|(name, _)| *name != plugin);
        files[named].tables.push((plugin, OURS));
    }
}

fn compare(suite: &str, seed: u64) {
    let _sandbox = Sandbox::enter();
    let setup = Setup::new(env!("CARGO_BIN_EXE_nearpull"))
        .env("PATH", Containerd::programs_of(suite))
        .set("cache.dir", "cache")
        .set("runtime.hosts_dir", HOSTS_DIR)
        .set("runtime.containerd_config", NAMES[0]);
    assert!(setup.program().args(["install", "--config"]).arg(setup.config_file()).finish().status.success());
    let known = [
        File { tables: vec![(CRI, OURS)], ..File::default() },
        File { disabled: Some(SHORT), ..File::default() },
        File { version: Some(2), tables: vec![(IMAGES, OURS)], ..File::default() },
    ];
    let mut random = crate::seeded(seed);
    let generated =
        (0..GENERATED).map(|_| (0..=random.below(2)).map(|_| File::generate(&mut random)).collect());
    let (mut mistakes, mut working) = (Vec::new(), 0);

    for mut files in known.map(|file| vec![file]).into_iter().chain(generated) {
        write(&setup, &files);
        let (is_read, mut fix) = (containerd_reads_hosts_dir(suite, &setup), doctors_fix(&setup));
        working += usize::from(is_read);
        if is_read != fix.is_none() {
            mistakes.push(format!("{files:?}\nis read: {is_read}, but doctor says {fix:?}"));
            continue;
        }
        // One mistake can hide another, such as mirrors in a table that was ignored.
        let (before, mut rounds) = (format!("{files:?}"), 0);
        while let Some(advice) = fix.as_ref().filter(|fix| fix.contains("set config_path") && rounds < 3) {
            follow(advice, &mut files);
            write(&setup, &files);
            (fix, rounds) = (doctors_fix(&setup), rounds + 1);
        }
        let is_settled = fix.as_ref().is_none_or(|fix| !fix.contains("set config_path"));
        if rounds > 0 && !(is_settled && containerd_reads_hosts_dir(suite, &setup) == fix.is_none()) {
            mistakes.push(format!("{before}\nbecame {files:?}\nand doctor says {fix:?}"));
        }
    }
    assert!(mistakes.is_empty(), "{}", mistakes.join("\n\n"));
    assert!(
        (3..GENERATED).contains(&working),
        "{working} of the configurations work, so little was compared"
    );
}

#[test]
fn doctor_agrees_with_containerd_1_6() {
    compare("bookworm", 16);
}

#[test]
fn doctor_agrees_with_containerd_1_7() {
    compare("trixie", 17);
}

#[test]
fn doctor_agrees_with_containerd_2_1() {
    compare("forky", 21);
}
