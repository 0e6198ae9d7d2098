//! Mirror settings for platforms that write the runtime's configuration themselves.

use std::str::FromStr;

use nearpull_oci::Registry;

use crate::{
    Error, Host, Settings, containerd,
    host::quoted,
    routes::{Routes, own_url},
};

/// GKE's nodes try this before Docker Hub, and a `registryHosts` entry replaces that default.
const GKE_HUB_MIRROR: &str = "https://mirror.gcr.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Bottlerocket,
    Gke,
    /// k3s and RKE2.
    K3s,
    Talos,
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "bottlerocket" => Ok(Self::Bottlerocket),
            "gke" => Ok(Self::Gke),
            "k3s" | "rke2" => Ok(Self::K3s),
            "talos" => Ok(Self::Talos),
            _ => Err(format!("{text:?} is not a platform: write bottlerocket, gke, k3s, rke2 or talos")),
        }
    }
}

/// The text to give the platform. nearpull comes first, then `existing` and the mirrors in the hosts directory.
pub fn platform_settings(
    platform: Platform,
    settings: &Settings,
    existing: &[(Registry, String)],
) -> Result<String, Error> {
    let mut routes = containerd::mirrors(&Host::new(settings), settings)?;
    let for_all = routes.entry(None).or_default().clone();
    let builtin = (platform == Platform::Gke).then(|| (Registry::docker_hub(), GKE_HUB_MIRROR.to_owned()));
    for (registry, url) in existing.iter().chain(&builtin) {
        let mirrors = routes.entry(Some(registry.clone())).or_default();
        if !mirrors.contains(url) {
            mirrors.push(url.clone());
        }
    }
    // GKE takes host names only; the others have a catch-all, from which a direct registry must be excepted.
    let named = if platform == Platform::Gke { &settings.registries } else { &settings.direct };
    for registry in named {
        routes.entry(Some(registry.clone())).or_insert_with(|| for_all.clone());
    }
    for (registry, mirrors) in &mut routes {
        match registry.as_ref().filter(|registry| settings.direct.contains(registry)) {
            None => mirrors.insert(0, settings.plain_url()),
            Some(registry) if mirrors.is_empty() => mirrors.push(own_url(registry)),
            Some(_) => {}
        }
    }
    Ok(render(platform, &routes))
}

fn render(platform: Platform, routes: &Routes) -> String {
    let heading = match platform {
        Platform::Bottlerocket => "# Add to the nodes' user data.\n",
        Platform::Gke => "# Give to gcloud with --containerd-config-from-file.\nregistryHosts:\n",
        Platform::K3s => {
            "# Merge into /etc/rancher/k3s/registries.yaml (RKE2: /etc/rancher/rke2).\nmirrors:\n"
        }
        Platform::Talos => {
            "# A patch for the machine configuration.\nmachine:\n  registries:\n    mirrors:\n"
        }
    };
    let entry = |(registry, mirrors): (&Option<Registry>, &Vec<String>)| {
        let name = quoted(registry.as_ref().map_or("*", Registry::as_str));
        let urls: Vec<String> = mirrors.iter().map(|url| quoted(url)).collect();
        let list = urls.join(", ");
        match platform {
            Platform::Bottlerocket => {
                format!("\n[[settings.container-registry.mirrors]]\nregistry = {name}\nendpoint = [{list}]\n")
            }
            Platform::Gke if registry.is_none() => String::new(),
            Platform::Gke => urls.iter().fold(format!("- server: {name}\n  hosts:\n"), |text, url| {
                format!("{text}  - host: {url}\n    capabilities: [HOST_CAPABILITY_PULL, HOST_CAPABILITY_RESOLVE]\n")
            }),
            Platform::K3s => format!("  {name}:\n    endpoint: [{list}]\n"),
            Platform::Talos => format!("      {name}:\n        endpoints: [{list}]\n"),
        }
    };
    heading.to_owned() + &routes.iter().map(entry).collect::<String>()
}
