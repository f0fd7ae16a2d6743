//! The fields of Kubernetes' built-in kinds, from `schema.txt`, which `scripts/kubernetes-schema` generates.
//!
//! ```text
//! apps/v1,Deployment apps/v1.Deployment            a kind and its message
//! apps/v1.Deployment 1:metadata:meta/v1.ObjectMeta a message and its fields, as NUMBER:KEY:TYPE
//! ```
//!
//! An empty key inlines the field, and a key that ends in `?` is left out when empty. A type is a scalar or a
//! message, after any of `*` (optional), `[]` (list) and `{}` (map from strings).

use std::collections::HashMap;
use std::sync::LazyLock;

static LINES: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    include_str!("schema.txt").lines().map(|line| line.split_once(' ').unwrap_or((line, ""))).collect()
});

pub struct Field {
    pub number: u32,
    pub key: &'static str,
    pub omit_empty: bool,
    pub of_type: &'static str,
}

pub fn message_of(api_version: &str, kind: &str) -> Option<&'static str> {
    LINES.get(format!("{api_version},{kind}").as_str()).copied()
}

pub fn fields(message: &str) -> impl Iterator<Item = Field> {
    LINES[message].split_whitespace().map(|field| {
        let mut parts = field.split(':');
        let mut part = || parts.next().expect("the generator writes three parts");
        let (number, key, of_type) = (part().parse().expect("a field number"), part(), part());
        Field { number, key: key.trim_end_matches('?'), omit_empty: key.ends_with('?'), of_type }
    })
}
