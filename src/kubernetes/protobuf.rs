//! A built-in object's protobuf, as the JSON that the API server would make of it.

use std::collections::BTreeSet;

use base64::Engine;
use serde_json::{Map, Value};

use super::schema::{self, Field};
use crate::error::{Error, Result};
use crate::format::wire::{Value as Raw, each_field};

/// Seconds from year 1, Go's zero time, to 1970.
const ZERO_TIME: i64 = -62_135_596_800;
const MAX_DEPTH: usize = 64;

/// The fields of one message, by number.
struct Message<'a>(Vec<(u32, Raw<'a>)>);

fn malformed(what: impl std::fmt::Display) -> Error {
    Error::failed(format!("its protobuf is malformed: {what}"))
}

fn number_in(raw: Raw<'_>) -> Result<i64> {
    if let Raw::Number(number) = raw { Ok(number as i64) } else { Err(malformed("bytes in place of a number")) }
}

fn bytes_in(raw: Raw<'_>) -> Result<&[u8]> {
    if let Raw::Bytes(bytes) = raw { Ok(bytes) } else { Err(malformed("a number in place of bytes")) }
}

impl<'a> Message<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut fields = Vec::new();
        each_field(bytes, |number, raw| {
            fields.push((number, raw));
            Some(())
        })
        .ok_or_else(|| malformed("a broken field"))?;
        Ok(Self(fields))
    }

    fn all(&self, number: u32) -> impl Iterator<Item = Raw<'a>> {
        self.0.iter().filter(move |(n, _)| *n == number).map(|(_, raw)| *raw)
    }

    fn number(&self, number: u32) -> Result<i64> {
        self.all(number).last().map_or(Ok(0), number_in)
    }

    fn bytes(&self, number: u32) -> Result<&'a [u8]> {
        self.all(number).last().map_or(Ok(&[]), bytes_in)
    }

    fn text(&self, number: u32) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes(number)?).into_owned())
    }
}

/// Decodes what follows the `k8s\0` magic. Also returns the fields that hold something but are not in the schema.
pub fn decode(envelope: &[u8]) -> Result<(Value, BTreeSet<String>)> {
    let envelope = Message::parse(envelope)?;
    let type_meta = Message::parse(envelope.bytes(1)?)?;
    let (api_version, kind) = (type_meta.text(1)?, type_meta.text(2)?);
    let message = schema::message_of(&api_version, &kind).ok_or_else(|| {
        Error::failed(format!(
            "this migrate has no schema for {}",
            crate::text::printable(format!("{api_version} {kind}"))
        ))
    })?;
    let mut decoder = Decoder::default();
    let mut object = decoder.message(message, envelope.bytes(2)?)?;
    object.extend([("apiVersion".into(), api_version.into()), ("kind".into(), kind.into())]);
    Ok((object.into(), decoder.unknown))
}

#[derive(Default)]
struct Decoder {
    depth: usize,
    unknown: BTreeSet<String>,
}

impl Decoder {
    fn message(&mut self, name: &str, bytes: &[u8]) -> Result<Map<String, Value>> {
        if self.depth == MAX_DEPTH {
            return Err(malformed(format!("more than {MAX_DEPTH} levels")));
        }
        self.depth += 1;
        let mut found = Message::parse(bytes)?;
        let mut object = Map::new();
        for field in schema::fields(name) {
            match self.field(&field, &found)? {
                Some(Value::Object(inline)) if field.key.is_empty() => object.extend(inline),
                Some(value) if !field.key.is_empty() => drop(object.insert(field.key.into(), value)),
                _ => {}
            }
            found.0.retain(|(number, _)| *number != field.number);
        }
        let filled = found.0.iter().filter(|(_, raw)| !matches!(raw, Raw::Number(0) | Raw::Bytes([])));
        self.unknown.extend(filled.map(|(number, _)| format!("field {number} of {name}")));
        self.depth -= 1;
        Ok(object)
    }

    /// `None` where Go's encoder leaves the field out.
    fn field(&mut self, field: &Field, found: &Message) -> Result<Option<Value>> {
        let of_type = field.of_type;
        let can_be_nil = of_type.starts_with(['*', '[', '{']);
        let Some(last) = found.all(field.number).last() else {
            // A plain field is always written, so a missing one is newer than the object.
            return Ok((!field.omit_empty && (can_be_nil || of_type == "bytes")).then_some(Value::Null));
        };
        let value = if let Some(item_type) = of_type.strip_prefix("[]") {
            found.all(field.number).map(|raw| self.value(item_type, raw)).collect::<Result<_>>()?
        } else if let Some(value_type) = of_type.strip_prefix("{}") {
            let entry = |raw: Raw| {
                let entry = Message::parse(bytes_in(raw)?)?;
                let value = entry.all(2).last().map_or(Ok(Value::Null), |raw| self.value(value_type, raw))?;
                Ok((entry.text(1)?, value))
            };
            found.all(field.number).map(entry).collect::<Result<Map<_, _>>>()?.into()
        } else {
            self.value(of_type, last)?
        };
        Ok((!field.omit_empty || can_be_nil || !is_empty(&value)).then_some(value))
    }

    fn value(&mut self, of_type: &str, raw: Raw) -> Result<Value> {
        let inner = || Message::parse(bytes_in(raw)?);
        Ok(match of_type.trim_start_matches('*') {
            "bool" => (number_in(raw)? != 0).into(),
            "int" => number_in(raw)?.into(),
            "string" => String::from_utf8_lossy(bytes_in(raw)?).into(),
            "bytes" => base64::prelude::BASE64_STANDARD.encode(bytes_in(raw)?).into(),
            "Strings" => inner()?.all(1).map(|raw| self.value("string", raw)).collect::<Result<_>>()?,
            "Quantity" => inner()?.text(1)?.into(),
            "IntOrString" => match inner()? {
                choice if choice.number(1)? == 0 => choice.number(2)?.into(),
                choice => choice.text(3)?.into(),
            },
            "Time" => time(&inner()?, 0)?,
            "MicroTime" => time(&inner()?, 6)?,
            "FieldsV1" | "RawExtension" => match inner()?.bytes(1)? {
                [] => Value::Null,
                embedded => super::object::self_describing(embedded)?,
            },
            message => self.message(message, bytes_in(raw)?)?.into(),
        })
    }
}

fn time(message: &Message, digits: usize) -> Result<Value> {
    let (seconds, nanoseconds) = (message.number(1)?, message.number(2)?);
    if message.0.is_empty() || seconds == ZERO_TIME {
        return Ok(Value::Null);
    }
    let time = jiff::Timestamp::new(seconds, nanoseconds as i32).map_err(malformed)?;
    Ok(format!("{time:.digits$}").into())
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
    }
}
