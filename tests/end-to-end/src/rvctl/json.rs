// SPDX-License-Identifier: GPL-2.0

//! The output of `--json`, and its documentation.

use crate::shell::{Output, read};
use serde_json::Value;
use std::collections::BTreeSet;

/// Parses the output. The section of `docs/rvctl-json.md` must name exactly its members.
#[track_caller]
pub fn documented(section: &str, output: Output) -> Value {
    documented_line(section, &output.text, &[])
}

/// The same, but the contents of the members in `elsewhere` are for another section.
#[track_caller]
pub fn documented_line(section: &str, text: &str, elsewhere: &[&str]) -> Value {
    let value = parse(text);
    assert_eq!(value["schema"], 1);
    let mut outline = value.clone();
    elsewhere.iter().for_each(|name| drop(outline[name].take()));
    let page = read("docs/rvctl-json.md");
    let mut names = documented_names(&page, section);
    names.insert("schema");
    assert_eq!(
        member_names(&outline),
        names,
        "the output and the documentation differ"
    );
    value
}

#[track_caller]
pub fn parse(text: &str) -> Value {
    serde_json::from_str(text).expect(text)
}

/// At any depth.
fn member_names(value: &Value) -> BTreeSet<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(member_names).collect(),
        Value::Object(members) => {
            let nested = members.values().flat_map(member_names);
            nested.chain(members.keys().map(String::as_str)).collect()
        }
        _ => BTreeSet::new(),
    }
}

/// What is in backquotes in the first column of the section's tables.
fn documented_names<'a>(page: &'a str, section: &str) -> BTreeSet<&'a str> {
    let lines = page
        .lines()
        .skip_while(|line| line.strip_prefix("## ") != Some(section));
    let lines = lines.skip(1).take_while(|line| !line.starts_with("## "));
    let cells = lines.filter_map(|line| line.split('|').nth(1));
    cells
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().expect("not a number")
}

#[track_caller]
pub fn items(value: &Value) -> &[Value] {
    value.as_array().expect("not an array")
}

/// One member of each item.
#[track_caller]
pub fn each(array: &Value, member: &str) -> Value {
    items(array)
        .iter()
        .map(|item| item[member].clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn names_are_found_at_any_depth_and_only_in_their_section() {
        let page = "## ping\n| `other` | x |\n## bw\n| Member | Type |\n| `a`, `b` | `no` |\n\n\
                    | `c` | |\n## doctor\n| `d` | |";
        let value = json!({ "a": [{ "b": { "c": null } }, 1] });
        assert_eq!(documented_names(page, "bw"), ["a", "b", "c"].into());
        assert_eq!(member_names(&value), ["a", "b", "c"].into());
        assert!(documented_names(page, "status").is_empty());
    }
}
