//! Requests to the v2 store (`etcdserver/apply_v2.go`, `v2store/store.go`).

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::error::{Error, Result};
use crate::format::request::V2;
use crate::format::v2::{Content, MAX_DEPTH, Node, Store, elements};
use crate::text::printable;
use crate::version::{Feature, Minor};

/// A node that is created to expire before the year 2000 is permanent.
const EARLIEST_EXPIRY: Timestamp = Timestamp::constant(946_684_800, 0);

pub struct Applier {
    pub store: Store,
    pub updated_directory: bool,
    /// Every node that expires, and some that no longer do. Built when the first SYNC needs it.
    expiries: Option<BTreeSet<(Timestamp, Vec<u8>)>>,
}

fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).expect("64 bits of nanoseconds are in range")
}

impl Applier {
    pub fn new(store: Store) -> Self {
        Self { store, updated_directory: false, expiries: None }
    }

    pub fn apply(&mut self, request: &V2, version: Minor) -> Result<()> {
        let in_order = format!("{:020}", self.store.index + 1);
        let mut path = elements(&request.path);
        if request.method == "POST" {
            path.push(in_order.as_bytes());
        }
        if path.len() > MAX_DEPTH + 1 && matches!(&*request.method, "PUT" | "POST") {
            let start = printable(path[1..6].join(&b'/'));
            return Err(Error::refused(format!("the v2 key /{start}/... has more than {MAX_DEPTH} levels"))
                .hint("delete it with the etcd that wrote it, and let that etcd take a snapshot"));
        }
        let conditional = request.prev_index > 0 || !request.prev_value.is_empty();
        let done = match (&*request.method, request.prev_exist) {
            ("SYNC", _) => {
                self.expire(timestamp(request.time));
                None
            }
            // The root and the namespaces in it are read-only.
            _ if matches!(path[..], [] | [b"0" | b"1"]) => None,
            ("POST", _) | ("PUT", Some(false)) => self.create(&path, request, false),
            ("PUT", None) if !conditional => self.create(&path, request, true),
            ("PUT", _) => self.update(&path, request, conditional, version),
            ("DELETE", _) => self.delete(&path, request, conditional),
            _ => None,
        };
        if done.is_some() {
            self.store.index += 1;
            if let (Some(expiries), 1..) = (&mut self.expiries, request.expiration.unsigned_abs()) {
                expiries.insert((timestamp(request.expiration), path.join(&b'/')));
            }
        }
        Ok(())
    }

    fn create(&mut self, path: &[&[u8]], request: &V2, replace: bool) -> Option<()> {
        let index = self.store.index + 1;
        let old = self.store.root.get(path);
        if old.is_some_and(|old| !replace || old.value().is_none()) {
            return None;
        }
        let value = if replace && request.refresh == Some(true) { old?.value()? } else { &request.value };
        let mut node = if request.dir { Node::dir(index) } else { Node::new(index, Content::File(value.into())) };
        node.expires = Some(timestamp(request.expiration)).filter(|time| *time >= EARLIEST_EXPIRY);
        let (name, parent) = path.split_last()?;
        self.store.root.make_dirs(parent, index)?.insert(name.to_vec(), node);
        Some(())
    }

    fn update(&mut self, path: &[&[u8]], request: &V2, conditional: bool, version: Minor) -> Option<()> {
        let node = self.store.root.get_mut(path).filter(|node| !conditional || matches(node, request))?;
        match &mut node.content {
            Content::File(value) => {
                if request.refresh != Some(true) {
                    value.clone_from(&request.value);
                }
                node.modified = self.store.index + 1;
            }
            Content::Dir(_) if !request.value.is_empty() || version.has(Feature::RejectsDirectoryTtlUpdate) => {
                return None;
            }
            Content::Dir(_) => self.updated_directory = true,
        }
        node.expires = (request.expiration != 0).then(|| timestamp(request.expiration));
        Some(())
    }

    fn delete(&mut self, path: &[&[u8]], request: &V2, conditional: bool) -> Option<()> {
        let node = self.store.root.get(path)?;
        let allowed = match node.children() {
            _ if conditional => matches(node, request),
            Some(children) => request.recursive || request.dir && children.is_empty(),
            None => true,
        };
        allowed.then(|| drop(self.store.root.remove(path)))
    }

    fn expire(&mut self, now: Timestamp) {
        let root = &mut self.store.root;
        let expiries = self.expiries.get_or_insert_with(|| {
            let mut expiries = BTreeSet::new();
            root.walk(&mut |path, node| expiries.extend(node.expires.map(|time| (time, path.to_vec()))));
            expiries
        });
        while expiries.first().is_some_and(|(time, _)| *time <= now) {
            let (time, path) = expiries.pop_first().expect("there is a first");
            let path = elements(&path);
            if root.get(&path).is_some_and(|node| node.expires == Some(time)) {
                root.remove(&path);
                self.store.index += 1;
            }
        }
    }
}

/// Whether the node is a file that meets each of the conditions given.
fn matches(node: &Node, request: &V2) -> bool {
    node.value().is_some_and(|value| request.prev_value.is_empty() || value == request.prev_value)
        && (request.prev_index == 0 || node.modified == request.prev_index)
}
