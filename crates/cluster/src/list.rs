//! Warm lists: labelled ConfigMaps that name images and the nodes that should hold them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use nearpull_oci::{Digest, ImageRef};

use crate::{ObjectName, Selector};

/// Selects the ConfigMaps that are warm lists.
pub const LABEL: &str = "nearpull/warm=true";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WarmList {
    /// `namespace/name`.
    pub name: String,
    pub images: BTreeSet<ImageRef>,
    /// `None` if it does not parse: the list then selects no node.
    selector: Option<Selector>,
    /// What does not parse. The other lines still count.
    pub errors: Vec<String>,
}

impl WarmList {
    pub fn read(map: ConfigMap) -> Self {
        let name = format!("{}/{}", map.namespace().unwrap_or_default(), map.name_any());
        let mut data = map.data.unwrap_or_default();
        // kubectl puts a file there unless it is UTF-8.
        let binary = map.binary_data.into_iter().flatten();
        data.extend(binary.map(|(key, bytes)| (key, encoding_rs::UTF_8.decode(&bytes.0).0.into())));
        let text = |key: &str| data.get(key).map_or("", String::as_str);
        let mut errors = Vec::new();
        if !data.contains_key("images") {
            errors.push(format!("{name} has no key \"images\""));
        }
        let unknown =
            Vec::from_iter(data.keys().filter(|key| !matches!(key.as_str(), "images" | "nodeSelector")));
        for key in &unknown {
            errors.push(format!(
                "{name} has the unknown key {key:?}; a warm list takes images and nodeSelector"
            ));
        }
        let mut images = BTreeSet::new();
        for (number, line) in lines(text("images")) {
            match line.parse::<ImageRef>() {
                Ok(image) => drop(images.insert(image)),
                Err(error) => errors.push(format!("{name}, images, line {number}: {error}")),
            }
        }
        let selector = lines(text("nodeSelector")).map(|(_, line)| line).collect::<Vec<_>>().join(" ");
        let selector =
            selector.parse().map_err(|error| errors.push(format!("{name}, nodeSelector: {error}"))).ok();
        // An unknown key may have been meant as the selector.
        let selector = selector.filter(|_| unknown.is_empty() || data.contains_key("nodeSelector"));
        Self { name, images, selector, errors }
    }

    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }

    /// The list's name and a hash of its images, by which a node says what exactly it holds.
    pub fn revision(&self) -> String {
        let text: String = self.images.iter().map(|image| format!("{image}\n")).collect();
        format!("{}@{:.12}", self.name, Digest::sha256(text.as_bytes()).hex())
    }
}

/// The numbered lines that say something.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text[encoding_rs::Encoding::for_bom(text.as_bytes()).map_or(0, |(_, length)| length)..]
        .lines()
        .flat_map(|line| line.split('\r'));
    let bare = lines.map(|line| line.split_once('#').map_or(line, |(line, _)| line).trim());
    (1..).zip(bare).filter(|(_, line)| !line.is_empty())
}

/// One list, `namespace/name`, or all those of a namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListPattern {
    pub namespace: ObjectName,
    pub name: Option<ObjectName>,
}

impl FromStr for ListPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (namespace, name) =
            text.split_once('/').map_or((text, None), |(namespace, name)| (namespace, Some(name)));
        Ok(Self { namespace: namespace.parse()?, name: name.map(str::parse).transpose()? })
    }
}

impl fmt::Display for ListPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.namespace)?;
        self.name.iter().try_for_each(|name| write!(f, "/{name}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn list(data: Value) -> WarmList {
        let map = json!({"metadata": {"namespace": "ci", "name": "base"}, "data": data});
        WarmList::read(serde_json::from_value(map).unwrap())
    }

    #[test]
    fn spelling_and_order_do_not_make_a_new_revision() {
        let plain = list(json!({"images": "docker.io/library/nginx:1\nghcr.io/org/app:latest"}));
        let untidy =
            list(json!({"images": "\u{feff}# base\r\n GHCR.io/org/app \r\n\r\nnginx:1 # web\r\nnginx:1"}));
        assert_eq!(untidy, plain);
        assert_eq!(list(json!({"images": "# base\rnginx:1\rghcr.io/org/app"})), plain);
        assert_eq!(untidy.revision(), plain.revision());
        assert_ne!(list(json!({"images": "nginx:2\nghcr.io/org/app"})).revision(), plain.revision());
    }

    #[test]
    fn a_wrong_line_is_named_and_the_rest_counts() {
        let list = list(json!({"images": "nginx\n\n- redis\nbusybox"}));
        assert_eq!(list.images.len(), 2);
        assert!(matches!(&list.errors[..], [only] if only.starts_with("ci/base, images, line 3: ")));
        assert!(list.errors[0].contains("one image a line"));
    }

    #[test]
    fn a_wrong_selector_selects_no_node_and_a_missing_one_all() {
        let labels = [("pool".into(), "gpu".into())].into();
        assert!(list(json!({"images": "nginx"})).selects(&labels));
        assert!(list(json!({"images": "nginx", "nodeSelector": "\u{feff}pool=gpu\r\n"})).selects(&labels));
        let wrong = list(json!({"image": "nginx", "nodeSelector": "pool: gpu"}));
        assert!(!wrong.selects(&labels));
        assert_eq!(wrong.errors.len(), 3);
    }

    #[test]
    fn a_misspelled_selector_is_named_and_selects_no_node() {
        let labels = [("pool".into(), "gpu".into())].into();
        for key in ["nodeselector", "node-selector", "selector"] {
            let wrong = list(json!({"images": "nginx", key: "pool=gpu"}));
            assert!(!wrong.selects(&labels));
            assert!(matches!(&wrong.errors[..], [only] if only.contains(&format!("unknown key {key:?}"))));
        }
        assert!(list(json!({"images": "nginx", "nodeSelector": "", "owner": "ci"})).selects(&labels));
    }

    #[test]
    fn a_list_saved_as_utf_16_reads_the_same() {
        let clean = list(json!({"images": "nginx\nredis:7"}));
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes = "\u{feff}nginx\r\nredis:7\r\n".encode_utf16().flat_map(order).collect();
            let binary_data = Some([("images".into(), k8s_openapi::ByteString(bytes))].into());
            let read = WarmList::read(ConfigMap { binary_data, ..ConfigMap::default() });
            assert_eq!((&read.images, &read.errors[..]), (&clean.images, &[][..]));
        }
    }
}
