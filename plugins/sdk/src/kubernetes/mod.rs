//! Reads and edits a Kubernetes object as it is stored: JSON, or protobuf in its envelope.
//!
//! An edit keeps the encoding and every field that it does not name, so no schema is needed. A path gives both the JSON
//! name and the protobuf number of each field; the numbers are in the `generated.proto` files of `k8s.io/api`.

mod json;
mod protobuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::Result;

const MAGIC: &[u8] = b"k8s\0";
/// Where the envelope holds the object.
const BODY: Part = Part::Field("", 2);

/// One level of a path: a field's JSON name and protobuf number, and which part of that field is meant.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    Field(&'a str, u32),
    /// The value under a key of a map.
    Key(&'a str, u32, &'a str),
    /// An element of a list.
    Item(&'a str, u32, usize),
}

pub const METADATA: Part = Part::Field("metadata", 1);
pub const NAME: [Part; 2] = [METADATA, Part::Field("name", 1)];
pub const NAMESPACE: [Part; 2] = [METADATA, Part::Field("namespace", 3)];

pub fn label(key: &str) -> [Part<'_>; 2] {
    [METADATA, Part::Key("labels", 11, key)]
}

pub fn annotation(key: &str) -> [Part<'_>; 2] {
    [METADATA, Part::Key("annotations", 12, key)]
}

/// An item of a ConfigMap (text) or of a Secret (bytes).
pub fn data(key: &str) -> [Part<'_>; 1] {
    [Part::Key("data", 2, key)]
}

pub struct Object(Stored);

enum Stored {
    Json(String),
    /// The envelope without its magic. etcd2 holds it in base64, and a conversion to etcd3 leaves it so.
    Protobuf {
        envelope: Vec<u8>,
        base64: bool,
    },
}

impl Object {
    pub fn parse(value: &[u8]) -> Result<Self> {
        let base64 = value.starts_with(b"azhzA");
        let bytes =
            if base64 { BASE64.decode(value).map_err(|_| "the value is not valid base64")? } else { value.into() };
        if let Some(envelope) = bytes.strip_prefix(MAGIC) {
            Ok(Self(Stored::Protobuf { envelope: envelope.into(), base64 }))
        } else if bytes.starts_with(b"{") {
            Ok(Self(Stored::Json(String::from_utf8(bytes).map_err(|_| "the value is not valid UTF-8")?)))
        } else if bytes.starts_with(b"k8s:enc:") {
            Err("the value is encrypted; pass --encryption-config".into())
        } else {
            Err("the value is not a Kubernetes object in JSON or protobuf".into())
        }
    }

    /// The value to store.
    pub fn encode(self) -> Vec<u8> {
        match self.0 {
            Stored::Json(text) => text.into(),
            Stored::Protobuf { envelope, base64: false } => [MAGIC, &envelope].concat(),
            Stored::Protobuf { envelope, base64: true } => BASE64.encode([MAGIC, &envelope].concat()).into(),
        }
    }

    pub fn api_version(&self) -> Result<Option<String>> {
        self.type_field(Part::Field("apiVersion", 1))
    }

    pub fn kind(&self) -> Result<Option<String>> {
        self.type_field(Part::Field("kind", 2))
    }

    fn type_field(&self, field: Part) -> Result<Option<String>> {
        match &self.0 {
            Stored::Json(text) => json::get(text, &[field]),
            Stored::Protobuf { envelope, .. } => protobuf::text(envelope, &[Part::Field("", 1), field]),
        }
    }

    pub fn text(&self, path: &[Part]) -> Result<Option<String>> {
        match &self.0 {
            Stored::Json(text) => json::get(text, path),
            Stored::Protobuf { envelope, .. } => protobuf::text(envelope, &in_body(path)),
        }
    }

    /// A field that JSON holds in base64, such as an item of a Secret.
    pub fn bytes(&self, path: &[Part]) -> Result<Option<Vec<u8>>> {
        match &self.0 {
            Stored::Json(text) => json::get::<String>(text, path)?
                .map(|text| BASE64.decode(text).map_err(|_| "the field is not base64".into()))
                .transpose(),
            Stored::Protobuf { envelope, .. } => Ok(protobuf::bytes(envelope, &in_body(path))?.map(Vec::from)),
        }
    }

    pub fn integer(&self, path: &[Part]) -> Result<Option<i64>> {
        match &self.0 {
            Stored::Json(text) => json::get(text, path),
            Stored::Protobuf { envelope, .. } => protobuf::integer(envelope, &in_body(path)),
        }
    }

    pub fn boolean(&self, path: &[Part]) -> Result<Option<bool>> {
        match &self.0 {
            Stored::Json(text) => json::get(text, path),
            Stored::Protobuf { .. } => Ok(self.integer(path)?.map(|number| number != 0)),
        }
    }

    /// Like every setter, this creates the levels that are missing. A list grows by one item at its end.
    pub fn set_text(&mut self, path: &[Part], text: &str) -> Result {
        self.set(path, || Some(json::string(text)), Some(protobuf::Value::Bytes(text.as_bytes())))
    }

    pub fn set_bytes(&mut self, path: &[Part], bytes: &[u8]) -> Result {
        self.set(path, || Some(json::string(&BASE64.encode(bytes))), Some(protobuf::Value::Bytes(bytes)))
    }

    pub fn set_integer(&mut self, path: &[Part], number: i64) -> Result {
        self.set(path, || Some(number.to_string()), Some(protobuf::Value::Varint(number as u64)))
    }

    pub fn set_boolean(&mut self, path: &[Part], flag: bool) -> Result {
        self.set(path, || Some(flag.to_string()), Some(protobuf::Value::Varint(flag.into())))
    }

    /// Removing the last key of a map removes the map, as Kubernetes does.
    pub fn remove(&mut self, path: &[Part]) -> Result {
        self.set(path, || None, None)
    }

    fn set(&mut self, path: &[Part], json: impl Fn() -> Option<String>, protobuf: Option<protobuf::Value>) -> Result {
        if path.is_empty() {
            return Err("the path is empty".into());
        }
        match &mut self.0 {
            Stored::Json(text) => *text = json::set(text, path, json())?,
            Stored::Protobuf { envelope, .. } => *envelope = protobuf::set(envelope, &in_body(path), protobuf)?,
        }
        Ok(())
    }
}

fn in_body<'a>(path: &[Part<'a>]) -> Vec<Part<'a>> {
    [&[BODY], path].concat()
}

#[cfg(test)]
mod tests;
