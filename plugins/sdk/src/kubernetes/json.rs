//! Edits JSON one level at a time, so that whatever is off the path keeps its bytes.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::Part;
use crate::Result;

#[derive(Clone, Copy)]
enum Level<'a> {
    Member(&'a str),
    MapKey(&'a str),
    Index(usize),
}

fn levels<'a>(path: &[Part<'a>]) -> Vec<Level<'a>> {
    let expand = |part: &Part<'a>| match *part {
        Part::Field(name, _) => vec![Level::Member(name)],
        Part::Key(name, _, key) => vec![Level::Member(name), Level::MapKey(key)],
        Part::Item(name, _, index) => vec![Level::Member(name), Level::Index(index)],
    };
    path.iter().flat_map(expand).collect()
}

/// serde's own message could quote a value.
fn parse<'a, T: serde::Deserialize<'a>>(text: &'a str) -> Result<Option<T>> {
    serde_json::from_str(text).map_err(|_| "the JSON is malformed, or a field on the path has another type".into())
}

/// A name, which is empty in an array, and the text of its value.
type Child<'a> = (String, &'a str);

/// The members of an object or the items of an array, in their order, and the position of the one that `level` names.
fn children<'a>(text: &'a str, level: Level) -> Result<(Vec<Child<'a>>, Option<usize>)> {
    match level {
        Level::Member(name) | Level::MapKey(name) => {
            let members = parse::<BTreeMap<String, &RawValue>>(text)?.unwrap_or_default();
            let mut members: Vec<_> = members.into_iter().map(|(name, value)| (name, value.get())).collect();
            members.sort_by_key(|(_, value)| value.as_ptr());
            let position = members.iter().position(|(found, _)| found == name);
            Ok((members, position))
        }
        Level::Index(index) => {
            let items = parse::<Vec<&RawValue>>(text)?.unwrap_or_default();
            let position = (index < items.len()).then_some(index);
            Ok((items.into_iter().map(|item| (String::new(), item.get())).collect(), position))
        }
    }
}

pub fn get<T: serde::de::DeserializeOwned>(mut text: &str, path: &[Part]) -> Result<Option<T>> {
    for level in levels(path) {
        let (children, Some(position)) = children(text, level)? else { return Ok(None) };
        text = children[position].1;
    }
    parse(text)
}

pub fn set(text: &str, path: &[Part], value: Option<String>) -> Result<String> {
    let edited = edit(text, &levels(path), value)?.unwrap_or_default();
    Ok(edited + &text[text.trim_end().len()..])
}

/// The new text of this level, or none if it is to go.
fn edit(text: &str, levels: &[Level], value: Option<String>) -> Result<Option<String>> {
    let Some((&level, deeper)) = levels.split_first() else { return Ok(value) };
    let (mut children, position) = children(text, level)?;
    if position.is_none() && value.is_none() {
        return Ok(Some(text.trim_end().into()));
    }
    let child = edit(position.map_or("null", |at| children[at].1), deeper, value)?;
    match (position, &child, level) {
        (Some(at), Some(child), _) => children[at].1 = child,
        (Some(at), None, _) => drop(children.remove(at)),
        (None, Some(child), Level::Member(name) | Level::MapKey(name)) => {
            let at = children.iter().position(|(other, _)| other.as_str() > name).unwrap_or(children.len());
            children.insert(at, (name.into(), child));
        }
        (None, Some(child), Level::Index(index)) if index == children.len() => children.push((String::new(), child)),
        (None, ..) => return Err("the index is past the end of the list".into()),
    }
    Ok(match level {
        Level::MapKey(_) if children.is_empty() => None,
        Level::Index(_) => Some(format!("[{}]", children.iter().map(|child| child.1).collect::<Vec<_>>().join(","))),
        _ => {
            let members: Vec<_> = children.iter().map(|(name, value)| format!("{}:{value}", string(name))).collect();
            Some(format!("{{{}}}", members.join(",")))
        }
    })
}

/// Escapes as Go does, so that setting a field back to its old text restores the old bytes.
pub fn string(text: &str) -> String {
    let quoted = serde_json::to_string(text).expect("any string is valid JSON");
    ['<', '>', '&', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(quoted, |quoted, c| quoted.replace(c, &format!("\\u{:04x}", c as u32)))
}
