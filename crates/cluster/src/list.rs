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
    pub mistakes: Vec<String>,
}

impl WarmList {
    pub fn read(map: ConfigMap) -> Self {
        let name = format!("{}/{}", map.namespace().unwrap_or_default(), map.name_any());
        let data = map.data.unwrap_or_default();
        let text = |key: &str| data.get(key).map_or("", String::as_str);
        let mut mistakes = Vec::new();
        if !data.contains_key("images") {
            mistakes.push(format!("{name} has no key \"images\""));
        }
        let mut images = BTreeSet::new();
        for (number, line) in lines(text("images")) {
            match line.parse::<ImageRef>() {
                Ok(image) => drop(images.insert(image)),
                Err(error) => mistakes.push(format!("{name}, images, line {number}: {error}")),
            }
        }
        let selector = lines(text("nodeSelector")).map(|(_, line)| line).collect::<Vec<_>>().join(" ");
        let selector =
            selector.parse().map_err(|error| mistakes.push(format!("{name}, nodeSelector: {error}"))).ok();
        Self { name, images, selector, mistakes }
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
        assert!(matches!(&list.mistakes[..], [only] if only.starts_with("ci/base, images, line 3: ")));
        assert!(list.mistakes[0].contains("one image a line"));
    }

    #[test]
    fn a_wrong_selector_selects_no_node_and_a_missing_one_all() {
        let labels = [("pool".into(), "gpu".into())].into();
        assert!(list(json!({"images": "nginx"})).selects(&labels));
        assert!(list(json!({"images": "nginx", "nodeSelector": "\u{feff}pool=gpu\r\n"})).selects(&labels));
        let wrong = list(json!({"image": "nginx", "nodeSelector": "pool: gpu"}));
        assert!(!wrong.selects(&labels));
        assert_eq!(wrong.mistakes.len(), 2);
    }
}
