//! Edits protobuf without a schema, so that whatever is off the path keeps its bytes.

use super::Part;
use crate::Result;

const MALFORMED: &str = "the protobuf is malformed, or a field on the path has another type";
const MAP_KEY: Part = Part::Field("", 1);
const MAP_VALUE: Part = Part::Field("", 2);

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
}

struct Field<'a> {
    number: u64,
    /// None for the fixed-width types.
    value: Option<Value<'a>>,
    encoded: &'a [u8],
}

impl<'a> Field<'a> {
    fn bytes(&self) -> Result<&'a [u8]> {
        match self.value {
            Some(Value::Bytes(bytes)) => Ok(bytes),
            _ => Err(MALFORMED.into()),
        }
    }
}

fn take_varint(input: &mut &[u8]) -> Result<u64> {
    let length = 1 + input.iter().take(10).position(|byte| byte & 0x80 == 0).ok_or(MALFORMED)?;
    let bytes = input.split_off(..length).ok_or(MALFORMED)?;
    Ok(bytes.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

fn push_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

fn fields(mut input: &[u8]) -> Result<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    while !input.is_empty() {
        let start = input;
        let tag = take_varint(&mut input)?;
        let value = match tag & 7 {
            0 => Some(Value::Varint(take_varint(&mut input)?)),
            2 => {
                let length = usize::try_from(take_varint(&mut input)?).map_err(|_| MALFORMED)?;
                Some(Value::Bytes(input.split_off(..length).ok_or(MALFORMED)?))
            }
            1 => input.split_off(..8).map(|_| None).ok_or(MALFORMED)?,
            5 => input.split_off(..4).map(|_| None).ok_or(MALFORMED)?,
            _ => return Err(MALFORMED.into()),
        };
        fields.push(Field { number: tag >> 3, value, encoded: &start[..start.len() - input.len()] });
    }
    Ok(fields)
}

fn number(part: Part) -> u64 {
    let (Part::Field(_, number) | Part::Key(_, number, _) | Part::Item(_, number, _)) = part;
    number.into()
}

fn map_key<'a>(entry: &Field<'a>) -> Result<&'a [u8]> {
    Ok(bytes(entry.bytes()?, &[MAP_KEY])?.unwrap_or_default())
}

fn position(fields: &[Field], part: Part) -> Result<Option<usize>> {
    let mut candidates = (0..fields.len()).filter(|at| fields[*at].number == number(part));
    match part {
        // Of several, a decoder keeps the last.
        Part::Field(..) => Ok(candidates.next_back()),
        Part::Item(.., index) => Ok(candidates.nth(index)),
        Part::Key(.., key) => {
            for at in candidates.rev() {
                if map_key(&fields[at])? == key.as_bytes() {
                    return Ok(Some(at));
                }
            }
            Ok(None)
        }
    }
}

/// Where Kubernetes would write a field that is absent: by number, and in a map by key.
fn vacancy(fields: &[Field], part: Part) -> Result<usize> {
    if let Part::Item(.., index) = part
        && index != fields.iter().filter(|field| field.number == number(part)).count()
    {
        return Err("the index is past the end of the list".into());
    }
    for (at, field) in fields.iter().enumerate() {
        let later_key = match part {
            Part::Key(.., key) if field.number == number(part) => map_key(field)? > key.as_bytes(),
            _ => false,
        };
        if later_key || field.number > number(part) {
            return Ok(at);
        }
    }
    Ok(fields.len())
}

fn get<'a>(message: &'a [u8], path: &[Part]) -> Result<Option<Value<'a>>> {
    let Some((&part, deeper)) = path.split_first() else { return Ok(Some(Value::Bytes(message))) };
    let fields = fields(message)?;
    let Some(at) = position(&fields, part)? else { return Ok(None) };
    match part {
        Part::Key(..) => get(fields[at].bytes()?, &[&[MAP_VALUE], deeper].concat()),
        _ if deeper.is_empty() => Ok(Some(fields[at].value.ok_or(MALFORMED)?)),
        _ => get(fields[at].bytes()?, deeper),
    }
}

pub fn bytes<'a>(message: &'a [u8], path: &[Part]) -> Result<Option<&'a [u8]>> {
    match get(message, path)? {
        None => Ok(None),
        Some(Value::Bytes(bytes)) => Ok(Some(bytes)),
        Some(Value::Varint(_)) => Err(MALFORMED.into()),
    }
}

pub fn text(message: &[u8], path: &[Part]) -> Result<Option<String>> {
    bytes(message, path)?.map(|bytes| String::from_utf8(bytes.into()).map_err(|_| MALFORMED.into())).transpose()
}

pub fn integer(message: &[u8], path: &[Part]) -> Result<Option<i64>> {
    match get(message, path)? {
        None => Ok(None),
        Some(Value::Varint(number)) => Ok(Some(number as i64)),
        Some(Value::Bytes(_)) => Err(MALFORMED.into()),
    }
}

fn encode(part: Part, value: Value) -> Vec<u8> {
    let (wire_type, varint, payload) = match value {
        Value::Varint(number) => (0, number, &[][..]),
        Value::Bytes(bytes) => (2, bytes.len() as u64, bytes),
    };
    let mut out = Vec::new();
    push_varint(&mut out, number(part) << 3 | wire_type);
    push_varint(&mut out, varint);
    out.extend_from_slice(payload);
    out
}

/// `message` with the field at `path` set to `value`, or removed.
pub fn set(message: &[u8], path: &[Part], value: Option<Value>) -> Result<Vec<u8>> {
    let (&part, deeper) = path.split_first().ok_or("the path is empty")?;
    let fields = fields(message)?;
    let found = position(&fields, part)?;
    let inner = || found.map_or(Ok(&[][..]), |at| fields[at].bytes());
    let field = match (part, value) {
        (_, None) if found.is_none() => return Ok(message.into()),
        (_, None) if deeper.is_empty() => Vec::new(),
        (Part::Key(.., key), _) => {
            let entry = set(inner()?, &[MAP_KEY], Some(Value::Bytes(key.as_bytes())))?;
            encode(part, Value::Bytes(&set(&entry, &[&[MAP_VALUE], deeper].concat(), value)?))
        }
        (_, Some(value)) if deeper.is_empty() => encode(part, value),
        _ => encode(part, Value::Bytes(&set(inner()?, deeper, value)?)),
    };
    let mut pieces: Vec<_> = fields.iter().map(|field| field.encoded).collect();
    match found {
        Some(at) => pieces[at] = &field,
        None => pieces.insert(vacancy(&fields, part)?, &field),
    }
    Ok(pieces.concat())
}
