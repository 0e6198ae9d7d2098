//! `docs/benchmarks.md`, where what stands between `<!-- NAME -->` and `<!-- end -->` is generated.
//! It has only some of the cases.

use std::{fs, path::Path};

use crate::table::Table;

pub fn write(case: &str, tables: &[Table], machine: &str) {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let mut page = fs::read_to_string(docs.join("benchmarks.md")).unwrap();
    if !page.contains(&format!("<!-- {case} -->")) {
        return;
    }
    replace(&mut page, case, &tables.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"));
    replace(&mut page, "machine", &format!("{machine}\n"));
    fs::write(docs.join("benchmarks.md"), page).unwrap();
}

fn replace(page: &mut String, name: &str, text: &str) {
    let marker = format!("<!-- {name} -->\n");
    let start = page.find(&marker).unwrap_or_else(|| panic!("the page has no {marker}")) + marker.len();
    let length = page[start..].find("<!-- end -->").unwrap();
    page.replace_range(start..start + length, &format!("{text}\n"));
}
