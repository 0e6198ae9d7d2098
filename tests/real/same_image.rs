//! For any hosts directory, containerd ends with the same image whether nearpull is running, stopped or never installed.
//!
//! Every host has another image under the same tag, so the digest tells which host containerd believed.

use std::{fs, path::Path};

use nearpull_testkit::{
    Auth, Authority, Fault, Finish, Image, KIB, Port, Random, Registry, Reply, Request, Setup, When,
    real::{Containerd, Sandbox},
};

use crate::{APP, HOST};

const GENERATED: usize = 24;
const LOGIN: &str = "robot:secret";

/// The failures that have been seen. `{name}` stands for that host's URL.
const KNOWN: [&str; 8] = [
    "",
    "server = '{by_ns}'\n[host]\n",
    "server = '{down}'\n",
    "server = '{plain}'\n",
    "[host.'{with_login}']\n",
    "[host.'{by_header}']\nheader.x-tenant = 'a'\n",
    "[host.'{plain}']\n[host.'{plain}'.rewrite]\n'(.*)' = 'approved/$1'\n",
    "capabilities = ['push']\n[host.'{empty}']\n",
];

struct Hosts {
    /// The registry comes first.
    servers: Vec<(&'static str, Registry)>,
    down: Port,
    private_ca: Authority,
    _system_ca: Authority,
}

impl Hosts {
    fn start(sandbox: &Sandbox) -> Self {
        let (system_ca, private_ca) = (Authority::generate(), Authority::generate());
        let ip = sandbox.add_host(HOST, &system_ca.file());
        let at = || Registry::with().ip(ip);
        let with_login = at().auth(Auth::Bearer).start();
        with_login.set_user("robot", "secret");
        with_login.make_private(APP, &["robot"]);
        let servers = vec![
            ("registry", at().tls(&system_ca).start()),
            ("private_ca", at().tls(&private_ca).start()),
            ("plain", at().start()),
            ("empty", at().start()),
            ("by_ns", choosing(at().start(), |request| request.parameter("ns").is_some())),
            ("by_header", choosing(at().start(), |request| request.headers.get("x-tenant").is_some())),
            ("with_login", with_login),
        ];
        Self { servers, down: Port::reserve_on(ip), private_ca, _system_ca: system_ca }
    }

    fn name(&self) -> String {
        format!("{HOST}:{}", self.servers[0].1.address().port())
    }

    /// Gives every host new images, so that neither containerd nor nearpull has any of their content.
    fn push_new_images(&self) {
        for (_, server) in self.servers.iter().filter(|(name, _)| *name != "empty") {
            ["v1", "other"].iter().for_each(|tag| server.push(APP, tag, &Image::unpackable(&[KIB])));
            server.forget();
        }
    }

    fn fill_in(&self, template: &str) -> String {
        self.servers.iter().fold(template.replace("{down}", &self.down.url()), |text, (name, server)| {
            // The certificates are for the name.
            let url = match server.url().starts_with("https") {
                true => format!("https://{HOST}:{}", server.address().port()),
                false => server.url(),
            };
            text.replace(&format!("{{{name}}}"), &url)
        })
    }

    fn have_served_layers_to_nearpull(&self) -> bool {
        let mut requests = self.servers.iter().flat_map(|(_, server)| server.requests(When::blobs()));
        requests.any(|request| request.headers.get("user-agent").is_some_and(|it| it.starts_with("nearpull")))
    }
}

/// Makes the tag mean another image to the requests that `is_expected` does not accept.
fn choosing(server: Registry, is_expected: fn(&Request) -> bool) -> Registry {
    let choose = move |request: &Request, reply| match is_expected(request) {
        true => reply,
        false => Reply::redirect(&format!("/v2/{APP}/manifests/other")),
    };
    server.if_asked(When::manifests().naming("/v1"), Fault::edit(choose));
    server
}

fn pick<'a>(random: &mut Random, choices: &[&'a str]) -> &'a str {
    choices[random.below(choices.len() as u64) as usize]
}

fn generate(random: &mut Random) -> String {
    let mut names =
        vec!["registry", "private_ca", "plain", "empty", "by_ns", "by_header", "with_login", "down"];
    let mut next_host = |random: &mut Random| {
        let name = names.swap_remove(random.below(names.len() as u64) as usize);
        let capabilities = ["", "", "", "capabilities = ['pull']\n", "capabilities = ['pull', 'resolve']\n"];
        let own = match name {
            "private_ca" => pick(random, &["", "ca = 'private.crt'\n", "skip_verify = true\n"]),
            "by_header" => pick(random, &["", "header.x-tenant = 'a'\n"]),
            _ => pick(random, &["", "", "", "", "", "", "capabilities = ['push']\n", "unheard_of = 1\n"]),
        };
        (
            name,
            if own.starts_with("capabilities") {
                own.into()
            } else {
                own.to_owned() + pick(random, &capabilities)
            },
        )
    };
    let mut text = String::from(pick(random, &["", "", "", "# A comment.\n", "\u{feff}"]));
    if random.below(2) == 0 {
        let (name, keys) = next_host(random);
        text += &format!("server = '{{{name}}}'\n{keys}");
    }
    text += pick(random, &["", "[host]\n"]);
    for _ in 0..random.below(4) {
        let (name, keys) = next_host(random);
        text += &format!("[host.'{{{name}}}']\n{keys}");
    }
    text
}

/// The digest that containerd has for the image after a pull, or `None` if the pull fails.
fn pull(containerd: &Containerd, image: &str) -> Option<String> {
    containerd.pull(image, &["--user", LOGIN]).ok()?;
    let images = containerd.images();
    let row = images.lines().find(|row| row.starts_with(image)).unwrap();
    row.split_whitespace().find(|word| word.starts_with("sha256:")).map(String::from)
}

fn run(setup: &Setup, command: &str) {
    let output = setup
        .program()
        .args([command, "--config"])
        .arg(setup.config_file())
        .arg("--cache-dir")
        .arg(setup.cache_dir())
        .finish();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// nearpull as it is on a node: reading containerd's directory itself, or reading the agent's copy.
fn nearpull(version: &str, hosts_dir: &Path, reads_copy: bool) -> Setup {
    let setup = Setup::new(env!("CARGO_BIN_EXE_nearpull"))
        .set("listen", "127.0.0.1:7439")
        .listen(&["127.0.0.1:7439"])
        .set("watchdog", "10m")
        .set("cache.min_free", "1MiB")
        .set("runtime.hosts_dir", hosts_dir)
        .set("runtime.containerd_config", "config.toml")
        .set("runtime.containerd_version", version);
    match reads_copy {
        true => setup.set("runtime.export_dir", "copy").set("upstream.hosts_dirs", ["copy"]),
        false => setup.set("upstream.hosts_dirs", [hosts_dir]),
    }
}

fn compare(suite: &str, seed: u64) {
    let sandbox = Sandbox::enter();
    let (hosts, containerd) = (Hosts::start(&sandbox), Containerd::start_from(&sandbox, suite));
    let (image, hosts_dir) = (format!("{}/{APP}:v1", hosts.name()), containerd.hosts_dir());
    let mut random = crate::seeded(seed);
    let generated: Vec<String> = (0..GENERATED).map(|_| generate(&mut random)).collect();
    let (mut differences, mut cached) = (Vec::new(), 0);

    for template in KNOWN.into_iter().chain(generated.iter().map(String::as_str)) {
        let directory =
            pick(&mut random, &["_default", &hosts.name(), &(hosts.name().replace(':', "_") + "_")])
                .to_owned();
        let write_directory = || {
            let directory = hosts_dir.join(&directory);
            _ = fs::remove_dir_all(&hosts_dir);
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("hosts.toml"), hosts.fill_in(template)).unwrap();
            fs::copy(hosts.private_ca.file(), directory.join("private.crt")).unwrap();
        };
        write_directory();
        hosts.push_new_images();
        let setup = nearpull(&containerd.version(), &hosts_dir, random.below(2) == 0);
        run(&setup, "install");

        let mut daemon = setup.start();
        let running = pull(&containerd, &image);
        cached += usize::from(hosts.have_served_layers_to_nearpull());
        daemon.kill();
        let stopped = pull(&containerd, &image);
        write_directory();
        let never = pull(&containerd, &image);

        if running != never || stopped != never {
            differences.push(format!(
                "{directory}:\n{template}\nrunning {running:?}\nstopped {stopped:?}\nnever   {never:?}\n"
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(cached > GENERATED / 3, "nearpull served only {cached} of the pulls, so little was compared");
}

#[test]
fn containerd_1_6_gets_the_same_image() {
    compare("bookworm", 16);
}

#[test]
fn containerd_1_7_gets_the_same_image() {
    compare("trixie", 17);
}

#[test]
fn containerd_2_1_gets_the_same_image() {
    compare("forky", 21);
}
