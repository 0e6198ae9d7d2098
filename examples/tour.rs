//! nearpull with no network: a local registry that is as slow as a distant one, the real daemon, and three pulls.
//!
//!     cargo run --release --example tour
#![allow(clippy::print_stdout, reason = "printing is its job")]

use std::{
    env,
    process::ExitCode,
    time::{Duration, Instant},
};

use nearpull_testkit::{Auth, Image, MIB, Registry, Setup};

const LAYERS: [u64; 4] = [160 * MIB, 24 * MIB, 8 * MIB, MIB];

fn main() -> anyhow::Result<ExitCode> {
    // The tour runs itself again as the proxy, so that it needs no other build.
    if env::args().nth(1).as_deref() == Some("serve") {
        return Ok(nearpull::main());
    }

    let registry = Registry::with()
        .auth(Auth::Bearer)
        .cdn()
        .latency(Duration::from_millis(30))
        .connection_rate(20 * MIB)
        .start();
    let image = Image::new(&LAYERS).multi_platform();
    registry.push("team/app", "v1", &image);
    println!("A registry at {} takes 30 ms a request and sends 20 MiB/s a connection.", registry.address());
    println!("Its image team/app:v1 has layers of {:?} MiB.", LAYERS.map(|size| size / MIB));

    let daemon = Setup::new(env::current_exe()?).registry("registry.example", &registry).start();
    println!("nearpull listens on {}, with an empty cache.\n", daemon.address());
    let proxied = daemon.client("registry.example", "team/app");

    println!("{:<8}{:>9}{:>10}{:>20}", "pull", "seconds", "speed-up", "from the registry");
    let mut direct = None;
    for (name, client) in [("direct", &registry.client("team/app")), ("cold", &proxied), ("warm", &proxied)] {
        registry.forget();
        let start = Instant::now();
        client.pull("v1", &image)?;
        let seconds = start.elapsed().as_secs_f64();
        let speed_up = *direct.get_or_insert(seconds) / seconds;
        println!("{name:<8}{seconds:>9.2}{speed_up:>9.1}x{:>16} MiB", registry.bytes_sent() / MIB);
    }

    let explain = |what, call: nearpull_testkit::Call| {
        println!("{what:<38}Cache-Status: {}", call.head().cache_status());
    };
    println!();
    explain("A layer:", proxied.blob(&image.layers[0]));
    explain("The tag:", proxied.manifest("v1"));
    registry.stop();
    explain("The tag, with the registry stopped:", proxied.manifest("v1"));
    proxied.pull("v1", &image)?;
    println!("The whole image still pulls. Every byte of every pull was checked.");
    Ok(ExitCode::SUCCESS)
}
