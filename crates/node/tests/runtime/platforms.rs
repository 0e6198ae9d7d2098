use nearpull_node::{Platform, platform_settings};

use crate::{Node, registries};

#[test]
fn gke_gets_each_listed_registry_and_keeps_its_hub_mirror() {
    let mut node = Node::with(&[]);
    node.settings.registries = registries(&["docker.io", "quay.io"]);

    let text = platform_settings(Platform::Gke, &node.settings, &[]).unwrap();

    assert_eq!(
        Vec::from_iter(text.lines().skip(1).filter(|line| !line.contains("capabilities"))),
        [
            "registryHosts:",
            "- server: \"docker.io\"",
            "  hosts:",
            "  - host: \"http://127.0.0.1:7439\"",
            "  - host: \"https://mirror.gcr.io\"",
            "- server: \"quay.io\"",
            "  hosts:",
            "  - host: \"http://127.0.0.1:7439\"",
        ]
    );
}

#[test]
fn a_catch_all_keeps_the_nodes_mirrors_and_excepts_direct_registries() {
    let mut node = Node::containerd(&[("/certs.d/docker.io/hosts.toml", "[host.'https://site.example']\n")]);
    node.settings.direct = registries(&["r.example:5000"]);
    let existing = [("quay.io".parse().unwrap(), "https://quay.example".into())];

    assert_eq!(
        platform_settings(Platform::Talos, &node.settings, &existing).unwrap(),
        r#"# A patch for the machine configuration.
machine:
  registries:
    mirrors:
      "*":
        endpoints: ["http://127.0.0.1:7439"]
      "docker.io":
        endpoints: ["http://127.0.0.1:7439", "https://site.example"]
      "quay.io":
        endpoints: ["http://127.0.0.1:7439", "https://quay.example"]
      "r.example:5000":
        endpoints: ["https://r.example:5000"]
"#
    );
}

#[test]
fn bottlerocket_gets_toml() {
    let text = platform_settings(Platform::Bottlerocket, &Node::with(&[]).settings, &[]).unwrap();

    let file: toml_edit::DocumentMut = text.parse().unwrap();
    let mirror = &file["settings"]["container-registry"]["mirrors"][0];
    assert_eq!(mirror["registry"].as_str(), Some("*"));
    assert_eq!(crate::strings(&mirror["endpoint"]), ["http://127.0.0.1:7439"]);
}
