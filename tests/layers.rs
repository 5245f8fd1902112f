//! Imports point one way: down the table in docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each module of `src/` with its row in the table, counted from the top.
fn rows() -> BTreeMap<String, usize> {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let table = page.rsplit("```").nth(1).unwrap().lines().skip(1);
    let row = |(index, line): (usize, &str)| {
        // A remark can follow the names, after a wider gap.
        let names = line.split("   ").next().unwrap().split_whitespace();
        Vec::from_iter(names.map(|name| (name.to_owned(), index)))
    };
    table.enumerate().flat_map(row).collect()
}

/// All the source of a module and its children.
fn source(module: &Path) -> String {
    let mut text = fs::read_to_string(module.with_extension("rs")).unwrap();
    for child in fs::read_dir(module).into_iter().flatten() {
        let child = child.unwrap().path();
        if child.extension().is_some_and(|extension| extension == "rs") {
            text += &source(&child.with_extension(""));
        }
    }
    text
}

/// The other modules that `module` names in its code.
fn imports(module: &str) -> BTreeSet<String> {
    let text = source(&Path::new("src").join(module));
    let code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    let paths = code.flat_map(|line| line.split("crate::").skip(1));
    let paths = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split(", ").collect(),
        None => vec![path],
    });
    let names = paths.map(|path| path.split(|c: char| !c.is_alphanumeric()).next().unwrap());
    names
        .filter(|name| *name != module)
        .map(str::to_owned)
        .collect()
}

#[test]
fn the_table_lists_every_module() {
    let root = fs::read_to_string("src/lib.rs").unwrap();
    let modules = root
        .lines()
        .filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';'));
    assert_eq!(Vec::from_iter(rows().keys()), Vec::from_iter(modules));
}

#[test]
fn imports_point_one_way() {
    let rows = rows();
    for (module, row) in &rows {
        for import in imports(module) {
            let is_below = rows.get(&import).is_some_and(|other| other > row);
            assert!(is_below, "{module} imports \"{import}\"");
        }
    }
}
