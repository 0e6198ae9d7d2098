//! What every source of content, and every source of records, must do. Each test runs once for each kind.

/// Makes a module for each kind of source, with one test for each check.
macro_rules! suite {
    ([$($source:ident),*], $checks:tt) => { $(suite!($source, $checks);)* };
    ($source:ident, [$($check:ident),* $(,)?]) => {
        mod $source {
            $(#[test] fn $check() { super::$check(super::$source); })*
        }
    };
}

mod content;
mod records;
