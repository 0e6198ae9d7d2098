//! What people write in files and variables, and the URLs that servers point to.
//!
//! The first character picks the kind of file, so that one corpus serves them all.
#![no_main]

use std::{collections::BTreeMap, fs, path::Path, sync::LazyLock};

use nearpull::config::Config;
use nearpull_cluster::{ListPattern, Selector, TaintKey};
use nearpull_node::Runtime;
use nearpull_upstream::{BaseUrl, CredentialSettings, Proxies, Upstreams, Url};
use tempfile::TempDir;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Some((kind, text)) = input.split_at_checked(1) else { return };
    match kind {
        "c" => drop(Config::parse(Path::new("nearpull.toml"), text, &|_| None)),
        "v" => drop(Config::parse(Path::new(""), "", &|_| Some(text.into()))),
        "w" => words(text),
        "u" => url(text),
        "h" => install(Runtime::Containerd, "certs.d/registry.example/hosts.toml", text),
        "r" => install(Runtime::Crio, "etc/containers/registries.conf", text),
        "t" => install(Runtime::Containerd, "etc/containerd/config.toml", text),
        "H" => read_upstream("certs.d/registry.example/hosts.toml", text),
        "D" => read_upstream("docker.json", text),
        "P" => read_upstream("providers.yaml", text),
        _ => {}
    }
});

fn words(text: &str) {
    let labels = BTreeMap::from([("zone".into(), "1".into())]);
    let _ = text.parse::<Selector>().map(|selector| selector.matches(&labels));
    let _ = (text.parse::<ListPattern>(), text.parse::<TaintKey>(), text.parse::<BaseUrl>());
    Proxies::new(|_| Some(text.into()));
}

/// Credentials follow a redirect within their origin, so a path must never name another.
fn url(location: &str) {
    let base = Url::parse("https://registry.example/v2/app/blobs/a?b").unwrap();
    let Some(url) = base.join(location) else { return };
    assert!(location.contains("//") || url.same_origin(&base), "{url}");
    assert!(Url::parse(&url.uri().to_string()).is_some_and(|again| again.same_origin(&url)));
}

fn write(root: &Path, file: &str, text: &str) {
    fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
    fs::write(root.join(file), text).unwrap();
}

/// Whatever the file held, uninstalling gives it back.
fn install(runtime: Runtime, file: &str, text: &str) {
    let root = TempDir::new().unwrap();
    write(root.path(), file, text);
    let hosts_dir = file.starts_with("certs.d").then(|| "/certs.d".into());
    let settings =
        nearpull_node::Settings { runtime, hosts_dir, host_root: root.path().into(), ..Default::default() };
    // This file names directories, so it is only looked at.
    if file.ends_with("config.toml") {
        return drop(nearpull_node::inspect(&settings));
    }
    if nearpull_node::ensure(&settings).is_ok() {
        assert!(nearpull_node::ensure(&settings).unwrap().changes.is_empty());
        nearpull_node::remove(&settings).unwrap();
    }
    assert!(text.contains("nearpull") || fs::read_to_string(root.path().join(file)).unwrap() == text);
}

/// Nothing is connected to, and no program is there to be run.
fn read_upstream(file: &str, text: &str) {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    let root = TempDir::new().unwrap();
    // SAFETY: the runtime's threads are idle between inputs.
    unsafe { std::env::set_var("PATH", root.path().join("bin")) };
    write(root.path(), file, text);
    let credentials = CredentialSettings {
        docker_configs: vec![root.path().join("docker.json")],
        providers: Some((root.path().join("providers.yaml"), root.path().join("bin"))),
    };
    let hosts_dirs = vec![root.path().join("certs.d")];
    let upstreams =
        Upstreams::new(nearpull_upstream::Settings { hosts_dirs, credentials, ..Default::default() });
    RUNTIME.block_on(async {
        if let Ok(upstream) = upstreams.get(&"registry.example".parse().unwrap()).await {
            upstream.registry.has_login(&"team/app".parse().unwrap(), None).await;
        }
    });
}
