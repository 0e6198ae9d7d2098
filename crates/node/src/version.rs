use std::str::FromStr;

/// containerd's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

/// Takes `1.7`, a Node's `containerd://2.1.9`, or the output of `containerd --version`.
impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = |word: &str| {
            let mut parts = word.trim_start_matches('v').split('.');
            Some(Self(parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
        };
        let version = match text.strip_prefix("containerd") {
            Some(rest) => rest.split([' ', '/']).find_map(numbers),
            None => numbers(text),
        };
        version.ok_or(format!("{text:?} is not a version of containerd, such as \"1.7\""))
    }
}
