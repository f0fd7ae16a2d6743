//! Protobuf fields borrowed from a buffer. prost copies every `bytes` field, which the paths that see each row and
//! each WAL record cannot afford.

use prost::encoding::{WireType, decode_key, decode_varint};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Takes one field off the front. `None` if it is malformed or of a type that etcd does not use.
#[inline]
pub fn take_field<'a>(message: &mut &'a [u8]) -> Option<(u32, Value<'a>)> {
    let (number, wire_type) = decode_key(message).ok()?;
    let varint = decode_varint(message).ok()?;
    match wire_type {
        WireType::Varint => Some((number, Value::Number(varint))),
        WireType::LengthDelimited => Some((number, Value::Bytes(message.split_off(..varint.try_into().ok()?)?))),
        _ => None,
    }
}

/// Visits each field in turn. `None` if the message is malformed or `visit` rejects a field.
#[inline]
pub fn each_field<'a>(mut message: &'a [u8], mut visit: impl FnMut(u32, Value<'a>) -> Option<()>) -> Option<()> {
    while !message.is_empty() {
        let (number, value) = take_field(&mut message)?;
        visit(number, value)?;
    }
    Some(())
}
