use serde::{Deserialize, Serialize};

use crate::Tag;

/// One page of `tags/list`.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct TagList {
    pub name: String,
    pub tags: Vec<Tag>,
}

impl TagList {
    /// Reads a registry's page, to be served under `name`. Artifactory's lists hold nulls and digests,
    /// which are dropped. `None` if the body is no tag list.
    pub fn parse(name: &str, body: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Page {
            // Required, though it may be null.
            #[serde(deserialize_with = "Option::deserialize")]
            tags: Option<Vec<Option<String>>>,
        }
        let tags = serde_json::from_slice::<Page>(body).ok()?.tags.into_iter().flatten().flatten();
        Some(Self { name: name.into(), tags: tags.filter_map(|tag| tag.parse().ok()).collect() })
    }

    /// Applies the `n` and `last` of `query` if the registry ignored them, as distribution 2 does.
    /// Returns the query of the next page if this cut the list.
    pub fn page(&mut self, query: &str) -> Option<String> {
        let value = |name: &str| {
            form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|pair| pair.1)
        };
        let n = value("n").and_then(|n| n.parse().ok()).unwrap_or(usize::MAX);
        let last = value("last").unwrap_or_default();
        if self.tags.len() <= n && self.tags.iter().all(|tag| tag.as_str() != last) {
            return None;
        }
        self.tags.sort_unstable();
        self.tags.retain(|tag| tag.as_str() > &*last);
        let cut = self.tags.len() > n;
        self.tags.truncate(n);
        self.tags.last().filter(|_| cut).map(|last| format!("n={n}&last={last}"))
    }
}

/// The query of the `rel="next"` target in a `Link` header, exactly as written: it may hold an opaque cursor.
pub fn next_page_query(link: &str) -> Option<&str> {
    link.split('<').find_map(|entry| {
        let (target, parameters) = entry.split_once('>')?;
        let is_next = parameters.split([';', ',']).any(|p| matches!(p.trim(), "rel=\"next\"" | "rel=next"));
        Some(target.split_once('?').filter(|_| is_next)?.1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(tags: &str, query: &str) -> (String, Option<String>) {
        let mut list = TagList::parse("app", format!(r#"{{"tags":{tags}}}"#).as_bytes()).unwrap();
        let next = list.page(query);
        (list.tags.iter().map(Tag::as_str).collect(), next)
    }

    #[test]
    fn paging_is_applied_only_where_the_registry_ignored_it() {
        let all = r#"["c","a",null,"sha256:00","d","b"]"#;
        assert_eq!(page(all, "n=2"), ("ab".into(), Some("n=2&last=b".into())));
        assert_eq!(page(all, "n=2&last=b"), ("cd".into(), None));
        assert_eq!(page(all, "n=0"), (String::new(), None));
        assert_eq!(page(r#"["b","a"]"#, "n=2&last=z"), ("ba".into(), None));
        assert_eq!(page("null", ""), (String::new(), None));
    }

    #[test]
    fn an_error_body_is_not_an_empty_list() {
        assert_eq!(TagList::parse("app", br#"{"errors":[]}"#), None);
    }

    #[test]
    fn only_the_next_link_is_followed() {
        let link =
            r#"</v2/a/tags/list?last=p>; rel="prev", <https://h/v2/a/tags/list?n=1&last=a%2Bb>; rel="next""#;
        assert_eq!(next_page_query(link), Some("n=1&last=a%2Bb"));
        assert_eq!(next_page_query(r#"</x?a=b>; rel="prev""#), None);
    }
}
