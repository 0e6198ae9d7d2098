//! Label selectors, as `kubectl -l` takes them.

use std::{collections::BTreeMap, str::FromStr};

use k8s_openapi::api::core::v1::NodeSelectorRequirement;

use crate::name::{is_key, is_name};

/// Requirements that must all hold. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<(String, Test)>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    Exists,
    Absent,
    In(Vec<String>),
    NotIn(Vec<String>),
    Above(i64),
    Below(i64),
}

impl Selector {
    /// Returns nothing if one of them is malformed, or has an operator that is not known.
    pub(crate) fn of_node_requirements(requirements: &[NodeSelectorRequirement]) -> Option<Self> {
        let read = |it: &NodeSelectorRequirement| {
            let values = it.values.as_deref().unwrap_or_default();
            let test = match (it.operator.as_str(), values) {
                ("Exists", _) => Test::Exists,
                ("DoesNotExist", _) => Test::Absent,
                ("In", _) => Test::In(values.to_vec()),
                ("NotIn", _) => Test::NotIn(values.to_vec()),
                ("Gt", [limit]) => Test::Above(limit.parse().ok()?),
                ("Lt", [limit]) => Test::Below(limit.parse().ok()?),
                _ => return None,
            };
            Some((it.key.clone(), test))
        };
        requirements.iter().map(read).collect::<Option<_>>().map(Self)
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = labels.get(key);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => value.is_some_and(|value| values.contains(value)),
                Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Test::Above(limit) => number().is_some_and(|number| number > *limit),
                Test::Below(limit) => number().is_some_and(|number| number < *limit),
            }
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let between_requirements = |c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        };
        let parse = |part: &str| {
            let part = part.trim();
            requirement(part).ok_or_else(|| {
                format!("{part:?} is not a requirement such as a=b, a!=b, a in (b,c), a notin (b,c), a or !a")
            })
        };
        text.split(between_requirements).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(text: &str) -> Option<(String, Test)> {
    let (key, test) = match text.strip_prefix('!') {
        Some(key) => (key.trim_start(), Test::Absent),
        None => {
            let end = text.find(|c: char| c.is_whitespace() || "=!<>".contains(c)).unwrap_or(text.len());
            (&text[..end], test(text[end..].trim_start())?)
        }
    };
    is_key(key).then(|| (key.to_owned(), test))
}

fn test(text: &str) -> Option<Test> {
    let value = |text: &str| Some(text.trim().to_owned()).filter(|value| value.is_empty() || is_name(value));
    let set = |text: &str| -> Option<Vec<String>> {
        text.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect()
    };
    if text.is_empty() {
        Some(Test::Exists)
    } else if let Some(rest) = text.strip_prefix("==").or_else(|| text.strip_prefix('=')) {
        Some(Test::In(vec![value(rest)?]))
    } else if let Some(rest) = text.strip_prefix("!=") {
        Some(Test::NotIn(vec![value(rest)?]))
    } else if let Some(rest) = text.strip_prefix("in") {
        set(rest).map(Test::In)
    } else if let Some(rest) = text.strip_prefix("notin") {
        set(rest).map(Test::NotIn)
    } else if let Some(rest) = text.strip_prefix('>') {
        rest.trim().parse().ok().map(Test::Above)
    } else {
        text.strip_prefix('<')?.trim().parse().ok().map(Test::Below)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn matches(selector: &str) -> bool {
        let labels = [("pool", "gpu"), ("example.com/cores", "8"), ("spot", "")];
        selector.parse::<Selector>().unwrap().matches(&labels.map(|(k, v)| (k.into(), v.into())).into())
    }

    #[test]
    fn every_operator_means_what_it_does_to_kubectl() {
        for selector in [
            " ",
            "pool=gpu",
            "pool == gpu ,\r\n spot",
            "spot=",
            "pool!=cpu,zone!=a",
            "pool in (cpu, gpu),! zone",
            "pool notin(cpu),zone notin (a,b)",
            "example.com/cores>7,example.com/cores < 9",
        ] {
            assert!(matches(selector), "{selector}");
        }
        for selector in
            ["pool=cpu", "pool=gpu,zone", "!spot", "zone=", "zone in (a)", "pool notin (a,gpu)", "pool>1"]
        {
            assert!(!matches(selector), "{selector}");
        }
    }

    #[test]
    fn what_kubectl_refuses_is_refused() {
        for selector in
            ["pool: gpu", "a=b,", "=b", "a in b", "a in (b", "!a=b", "a=b c", "A.b/c", "a>b", "a=é"]
        {
            assert!(selector.parse::<Selector>().is_err(), "{selector}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7439), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_requirement_and_its_opposite_never_agree(key in "pool|spot|[a-z]{1,3}", value in "gpu|[a-z]{0,2}") {
            for (one, other) in [("{k}={v}", "{k}!={v}"), ("{k} in (x,{v})", "{k} notin ({v},x)"), ("{k}", "!{k}")] {
                let fill = |form: &str| form.replace("{k}", &key).replace("{v}", &value);
                prop_assert_ne!(matches(&fill(one)), matches(&fill(other)));
            }
        }
    }
}
