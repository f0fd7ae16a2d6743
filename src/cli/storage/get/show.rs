//! Keys and objects as text, JSON or YAML, one at a time, and never in a way that can drive a terminal.

use base64::Engine;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::cli::output::Format;
use crate::error::{Error, Result};
use crate::text::{printable, printable_lines};
use crate::tool::get::Entry;

pub struct Item {
    pub entry: Entry,
    pub object: Option<Value>,
}

/// What JSON and YAML hold at the top.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// An object, or else a record.
    One,
    /// kubectl's `List` of those.
    List,
    /// An array of records.
    Records,
}

pub struct Printer {
    pub format: Format,
    pub shape: Shape,
    pub history: bool,
    pub keys_only: bool,
    pub printed: usize,
}

impl Printer {
    pub fn item(&mut self, item: Item) -> Result<String> {
        let first = self.printed == 0;
        self.printed += 1;
        if self.format == Format::Text {
            return self.text(&item);
        }
        let value = match item {
            Item { object: Some(object), .. } if self.shape != Shape::Records => object,
            item => record(item),
        };
        let opening = |text| if first { text } else { "" };
        Ok(match (self.format, self.shape) {
            (Format::Json, Shape::One) => json(&value)? + "\n",
            (Format::Json, shape) => {
                let (start, indent) = match shape {
                    Shape::List => ("{\n    \"apiVersion\": \"v1\",\n    \"items\": [", "\n        "),
                    _ => ("[", "\n    "),
                };
                format!("{}{indent}{}", if first { start } else { "," }, json(&value)?.replace('\n', indent))
            }
            (_, Shape::One) => yaml(&value, "")?,
            (_, Shape::List) => opening("apiVersion: v1\nitems:\n").to_owned() + &yaml(&value, "- ")?,
            (_, Shape::Records) => yaml(&value, "- ")?,
        })
    }

    pub fn end(&self) -> &'static str {
        match (self.format, self.shape, self.printed) {
            (Format::Text, ..) | (_, Shape::One, _) | (Format::Yaml, Shape::Records, 1..) => "",
            (_, Shape::Records, 0) => "[]\n",
            (Format::Json, Shape::Records, _) => "\n]\n",
            (Format::Json, Shape::List, 0) => {
                "{\n    \"apiVersion\": \"v1\",\n    \"items\": [],\n    \"kind\": \"List\"\n}\n"
            }
            (Format::Json, Shape::List, _) => "\n    ],\n    \"kind\": \"List\"\n}\n",
            (Format::Yaml, Shape::List, 0) => "apiVersion: v1\nitems: []\nkind: List\n",
            (Format::Yaml, Shape::List, _) => "kind: List\n",
        }
    }

    /// Objects make a YAML stream that kubectl takes; other keys and values alternate, as with etcdctl.
    fn text(&self, Item { entry, object }: &Item) -> Result<String> {
        let remark = match entry.deleted_at {
            Some(revision) => format!(" (deleted at revision {revision})"),
            None if self.history => format!(" (revision {})", entry.mod_revision),
            None if entry.directory => "/".into(),
            None => String::new(),
        };
        let title = printable(&entry.key) + &remark;
        Ok(match (object, &entry.value) {
            // YAML ends a comment at these two as well.
            (Some(object), _) => format!("---\n# {}\n{}", title.replace(LINE_SEPARATORS, " "), yaml(object, "")?),
            (None, Some(value)) if !self.keys_only => format!("{title}\n{}\n", value_text(value)),
            _ => title + "\n",
        })
    }
}

const LINE_SEPARATORS: [char; 2] = ['\u{2028}', '\u{2029}'];

/// Keeps the lines of a value, and escapes all else that is not plain text.
pub fn value_text(value: &[u8]) -> String {
    str::from_utf8(value).map_or_else(|_| printable(value), printable_lines)
}

/// What etcd knows of a key. Bytes that are not UTF-8 go in `key_base64` and `value_base64`.
fn record(Item { entry, object }: Item) -> Value {
    let bytes = |name: &str, bytes: Vec<u8>| match String::from_utf8(bytes) {
        Ok(text) => (name.to_owned(), Value::from(text)),
        Err(other) => (format!("{name}_base64"), base64::prelude::BASE64_STANDARD.encode(other.into_bytes()).into()),
    };
    let mut record = Map::from_iter([bytes("key", entry.key)]);
    let numbers =
        [("create_revision", entry.create_revision), ("mod_revision", entry.mod_revision), ("version", entry.version)];
    record.extend(numbers.into_iter().filter(|(_, number)| *number != 0).map(|(name, n)| (name.into(), n.into())));
    // As etcdctl spells it; as a number it would not survive a reader that uses floats.
    record.extend((entry.lease != 0).then(|| ("lease".into(), format!("{:x}", entry.lease).into())));
    record.extend(entry.deleted_at.map(|revision| ("deleted_at".into(), revision.into())));
    record.extend(entry.directory.then(|| ("directory".into(), true.into())));
    record.extend(entry.expires.map(|time| ("expires".into(), time.to_string().into())));
    record.extend(object.map(|object| ("object".into(), object)).or(entry.value.map(|value| bytes("value", value))));
    record.into()
}

fn is_unsafe(c: char) -> bool {
    c > '~' && (LINE_SEPARATORS.contains(&c) || printable(c.encode_utf8(&mut [0; 4])).starts_with('\\'))
}

/// Indented as kubectl does. JSON itself escapes only the ASCII controls.
fn json(value: &Value) -> Result<String> {
    let formatter = serde_json::ser::PrettyFormatter::with_indent(b"    ");
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), formatter);
    value.serialize(&mut serializer).map_err(Error::failed)?;
    let text = String::from_utf8(serializer.into_inner()).expect("JSON is UTF-8");
    let escape = |piece: &str| match piece.chars().next_back().filter(|last| is_unsafe(*last)) {
        Some(last) => format!("{}\\u{:04x}", &piece[..piece.len() - last.len_utf8()], u32::from(last)),
        None => piece.into(),
    };
    Ok(text.split_inclusive(is_unsafe).map(escape).collect())
}

/// A document, or after `dash` an item of a list. Where YAML would show an unsafe character, JSON is YAML too.
fn yaml(value: &Value, dash: &str) -> Result<String> {
    let text = if dash.is_empty() { serde_saphyr::to_string(value) } else { serde_saphyr::to_string(&[value]) };
    let text = text.map_err(Error::failed)?;
    if text.contains(|c: char| is_unsafe(c) || c.is_control() && c != '\n' && c != '\t') {
        return Ok(format!("{dash}{}\n", json(value)?.replace('\n', "\n  ")));
    }
    Ok(text)
}
