//! What a client or an operator writes: routes, names, digests, `Range` and `Accept`.
#![no_main]

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use nearpull_oci::{
    Accept, ByteRange, ImageRef, Name, Naming, Platform, Reference, Registry, RegistryPattern, Resource,
    Route,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    route(text);
    range(text);
    survives_printing::<ImageRef>(text);
    survives_printing::<Name>(text);
    survives_printing::<Reference>(text);
    survives_printing::<Registry>(text);
    survives_printing::<RegistryPattern>(text);
    let _ = text.parse::<Platform>().map(|platform| platform.to_string());
    let accept = Accept::from_headers(text.lines());
    assert_eq!(Accept::from_headers([accept.as_str()]).class(), accept.class());
});

fn survives_printing<T: FromStr + Display + Debug + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

/// What a route holds goes into URLs, file names and logs unescaped.
fn route(target: &str) {
    let naming = Naming {
        default_registry: Registry::docker_hub(),
        configured: vec!["registry:5000".parse().unwrap()],
        own: vec![([127, 0, 0, 1], 7439).into()],
    };
    let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
    let Ok(Route::Pull(name, resource)) = naming.route(path, query) else { return };
    let last = match resource {
        Resource::Manifest(reference) => reference.to_string(),
        Resource::Blob(digest) | Resource::Referrers(digest) => digest.to_string(),
        Resource::Tags => "list".into(),
    };
    let spelled = format!("{name}/{last}");
    assert!(
        spelled.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/.:_-[]".contains(&byte)),
        "{spelled}"
    );
    assert!(spelled.split('/').all(|segment| !matches!(segment, "" | "." | "..")), "{spelled}");
    assert!(!name.registry.is_loopback() || name.registry.port() != Some(7439), "{spelled} loops");
}

fn range(header: &str) {
    let ranges = ByteRange::parse(header);
    assert_eq!(ByteRange::parse(&ByteRange::header(&ranges).unwrap_or_default()), ranges);
    let Some(range) = ranges.last() else { return };
    for size in [0, 1, 1000, u64::MAX] {
        assert!(range.within(size).is_none_or(|span| span.start < span.end && span.end <= size));
    }
}
