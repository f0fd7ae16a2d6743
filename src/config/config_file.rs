//! The YAML file of `etcd --config-file`. etcd ignores keys that it does not know, so a stale one fails silently.

use super::edit::{self, Entry, Syntax, quoted};
use super::rules::{Setting, is_tls};
use super::tree::{self, Content, Node};
use super::{Action, Change, Route, Translation, flags};
use crate::error::Result;

const RETENTION: &str = "auto-compaction-retention";
const CATCH_UP: (&str, &str) = ("experimental-snapshot-catchup-entries", "experimental-snapshot-catch-up-entries");
const SECTIONS: [(&str, &str); 2] = [("client-transport-security", ""), ("peer-transport-security", "peer-")];

pub fn is_one(root: &Node) -> bool {
    let is_setting = |key| flags::is_known(key) || SECTIONS.iter().any(|(section, _)| *section == key);
    root.pairs().any(|(key, _)| key.text().is_some_and(is_setting))
}

pub fn translate(text: &str, root: &Node, route: &Route) -> Result<Translation<String>> {
    let mut translation =
        edit::translate(text, entries(text, root), route, |new| Ok(entries(new, &tree::parse(new)?)))?;
    // The retention is a number up to 3.2 and a string from 3.3, and neither takes the other.
    if let Some(node) = tree::parse(&translation.output)?.get(RETENTION)
        && let Some(hours) = node.text().filter(|text| text.parse::<u64>().is_ok())
    {
        let wants_string = route.to.takes("auto-compaction-mode");
        if wants_string != translation.output[node.span.clone()].starts_with(['"', '\'']) {
            let typed = if wants_string { quoted(hours) } else { hours.into() };
            translation.output.replace_range(node.span.clone(), &typed);
            let detail = format!("etcd {} wants a {}", route.to, if wants_string { "string" } else { "number" });
            translation.changes.push(Change::new(RETENTION, Action::Replaced, detail));
        }
    }
    Ok(translation)
}

fn entries(text: &str, root: &Node) -> Vec<Entry> {
    let entry = |name: &str, parent: &Node, key: &Node, value: &Node| {
        let joined = match &value.content {
            Content::Scalar(text) => text.clone(),
            Content::List(items) => items.iter().filter_map(Node::text).collect::<Vec<_>>().join(","),
            Content::Map(_) | Content::Alias => text[value.span.clone()].into(),
        };
        let after_colon = || text[key.span.end..].find(':').map_or(key.span.end, |colon| key.span.end + colon + 1);
        let end = if value.span.is_empty() || value.span.end < key.span.end { after_colon() } else { value.span.end };
        Entry {
            setting: Setting::flag(name, &joined),
            span: key.span.start..end,
            syntax: Syntax::Key,
            in_flow: parent.flow,
        }
    };
    let mut found = Vec::new();
    for (key, value) in root.pairs() {
        let name = key.text().unwrap_or_default();
        let Some((section, prefix)) = SECTIONS.iter().find(|(section, _)| *section == name) else {
            found.push(entry(if name == CATCH_UP.1 { CATCH_UP.0 } else { name }, root, key, value));
            continue;
        };
        for (inner_key, inner_value) in value.pairs() {
            let name = inner_key.text().unwrap_or_default();
            let is_flag = is_tls(name) && !name.starts_with("peer-");
            let name = if is_flag { format!("{prefix}{name}") } else { format!("{section}.{name}") };
            found.push(entry(&name, value, inner_key, inner_value));
        }
    }
    found
}

/// The key under which the file has a flag.
pub fn key_of(flag: &str) -> &str {
    match flag {
        _ if flag == CATCH_UP.0 => CATCH_UP.1,
        _ if is_tls(flag) => flag.trim_start_matches("peer-"),
        _ => flag,
    }
}

/// A value in the YAML type that etcd expects.
pub fn typed(setting: &Setting) -> String {
    match setting.name.as_str() {
        "log-outputs" => format!("[{}]", setting.value.split(',').map(quoted).collect::<Vec<_>>().join(", ")),
        name if flags::is_switch(name) => setting.value.clone(),
        _ => quoted(&setting.value),
    }
}
