//! The private images that pods had to wait for, because nothing opened them to their prefetch.

use nearpull_admin::Status;

use super::{Check, Finding};

const PREFETCH: Check = Check("prefetch");

pub fn examine(status: Option<&Status>) -> impl Iterator<Item = Finding> {
    status.and_then(|status| status.prefetch.as_ref()).into_iter().flat_map(|it| &it.closed).map(|it| {
        PREFETCH.warn(
            format_args!("{} is private, and was not fetched ahead for {}", it.image, it.pods_text()),
            it.fix.as_deref().unwrap_or_default(),
        )
    })
}
