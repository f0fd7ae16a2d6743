//! The v2 store (`etcdserver/api/v2store`): a tree, saved as JSON. `/0` is the cluster's own, `/1` holds clients' keys
//! and `/2` v2 auth.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::ser::{Error as _, SerializeStruct};
use serde::{Deserialize, Serialize};

/// How many levels a key may have. Each costs two of the 128 that the JSON parser allows.
pub const MAX_DEPTH: usize = 60;

pub const CLUSTER: &[u8] = b"0";
pub const KEYS: &[u8] = b"1";
pub const AUTH: &[u8] = b"2";

/// Go's zero time, which stands for "never".
const NEVER: &str = "0001-01-01T00:00:00Z";

pub type Children = BTreeMap<Vec<u8>, Node>;

#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "StoredNode")]
pub struct Node {
    pub created: u64,
    pub modified: u64,
    pub expires: Option<Timestamp>,
    pub content: Content,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Content {
    File(Vec<u8>),
    Dir(Children),
}

#[derive(Clone, PartialEq, Eq, Deserialize)]
pub struct Store {
    #[serde(rename = "Root")]
    pub root: Node,
    /// Counts changes to the store; it is not the raft index.
    #[serde(rename = "CurrentIndex")]
    pub index: u64,
}

/// The elements of a path, cleaned as Go's `path.Clean` does.
pub fn elements(path: &[u8]) -> Vec<&[u8]> {
    let mut elements = Vec::new();
    for element in path.split(|byte| *byte == b'/') {
        match element {
            b"" | b"." => {}
            b".." => drop(elements.pop()),
            name => elements.push(name),
        }
    }
    elements
}

impl Node {
    pub fn new(index: u64, content: Content) -> Self {
        Self { created: index, modified: index, expires: None, content }
    }

    pub fn dir(index: u64) -> Self {
        Self::new(index, Content::Dir(Children::new()))
    }

    pub fn value(&self) -> Option<&[u8]> {
        if let Content::File(value) = &self.content { Some(value) } else { None }
    }

    pub fn children(&self) -> Option<&Children> {
        if let Content::Dir(children) = &self.content { Some(children) } else { None }
    }

    pub fn children_mut(&mut self) -> Option<&mut Children> {
        if let Content::Dir(children) = &mut self.content { Some(children) } else { None }
    }

    pub fn get(&self, path: &[&[u8]]) -> Option<&Self> {
        path.iter().try_fold(self, |node, name| node.children()?.get(*name))
    }

    pub fn get_mut(&mut self, path: &[&[u8]]) -> Option<&mut Self> {
        path.iter().try_fold(self, |node, name| node.children_mut()?.get_mut(*name))
    }

    /// The children of the directory at `path`, which is made at `index` if missing. `None` if a file is in the way.
    pub fn make_dirs(&mut self, path: &[&[u8]], index: u64) -> Option<&mut Children> {
        path.iter().try_fold(self.children_mut()?, |children, name| {
            children.entry(name.to_vec()).or_insert_with(|| Self::dir(index)).children_mut()
        })
    }

    pub fn remove(&mut self, path: &[&[u8]]) -> Option<Self> {
        let (name, parent) = path.split_last()?;
        self.get_mut(parent)?.children_mut()?.remove(*name)
    }

    /// Visits every node below this one, parents first, with its path from here.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&[u8], &'a Self)) {
        self.walk_from(&mut Vec::new(), visit);
    }

    fn walk_from<'a>(&'a self, path: &mut Vec<u8>, visit: &mut impl FnMut(&[u8], &'a Self)) {
        let parent = path.len();
        for (name, child) in self.children().into_iter().flatten() {
            path.push(b'/');
            path.extend(name);
            visit(path, child);
            child.walk_from(path, visit);
            path.truncate(parent);
        }
    }
}

impl Default for Store {
    fn default() -> Self {
        let mut root = Node::dir(0);
        root.make_dirs(&[KEYS], 0);
        Self { root, index: 0 }
    }
}

impl Store {
    /// Visits each of the clients' keys and directories, by the path that clients use.
    pub fn walk_keys<'a>(&'a self, mut visit: impl FnMut(&[u8], &'a Node)) {
        self.root.get(&[KEYS]).inspect(|keys| keys.walk(&mut visit));
    }

    /// Takes clients' keys and v2 auth out of the store.
    pub fn take_data(&mut self) -> Self {
        std::mem::replace(self, Self { index: self.index, ..Self::default() })
    }

    /// The store with `cluster` as its `/0`. The error is a path whose name or value JSON cannot carry.
    pub fn to_json(&self, cluster: &Node) -> Result<Vec<u8>, serde_json::Error> {
        #[derive(Serialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved<'a> {
            root: Located<'a>,
            current_index: u64,
            current_version: u8,
        }
        // With no event history in the file, etcd tells a watcher from an older index that it was cleared.
        let root = Located { path: "/".into(), node: &self.root, cluster: Some(cluster) };
        serde_json::to_vec(&Saved { root, current_index: self.index, current_version: 2 })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredNode {
    created_index: u64,
    modified_index: u64,
    #[serde(deserialize_with = "expiry")]
    expire_time: Option<Timestamp>,
    value: String,
    children: Option<BTreeMap<String, Node>>,
}

fn expiry<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    match <&str>::deserialize(deserializer)? {
        NEVER => Ok(None),
        time => time.parse().map(Some).map_err(serde::de::Error::custom),
    }
}

impl TryFrom<StoredNode> for Node {
    type Error = &'static str;

    fn try_from(stored: StoredNode) -> Result<Self, Self::Error> {
        if stored.created_index.max(stored.modified_index) > u64::MAX >> 3 {
            return Err("an index is too large to be a revision");
        }
        let content = match stored.children {
            Some(children) => Content::Dir(children.into_iter().map(|(name, node)| (name.into(), node)).collect()),
            None => Content::File(stored.value.into()),
        };
        Ok(Self {
            created: stored.created_index,
            modified: stored.modified_index,
            expires: stored.expire_time,
            content,
        })
    }
}

/// A node with the full path that the JSON repeats in it.
struct Located<'a> {
    path: String,
    node: &'a Node,
    cluster: Option<&'a Node>,
}

struct ChildrenOf<'a>(&'a Located<'a>, &'a Children);

impl Serialize for Located<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let value = str::from_utf8(self.node.value().unwrap_or_default()).map_err(|_| S::Error::custom(&self.path))?;
        let mut fields = serializer.serialize_struct("node", 6)?;
        fields.serialize_field("Path", &self.path)?;
        fields.serialize_field("CreatedIndex", &self.node.created)?;
        fields.serialize_field("ModifiedIndex", &self.node.modified)?;
        match &self.node.expires {
            Some(time) => fields.serialize_field("ExpireTime", time)?,
            None => fields.serialize_field("ExpireTime", NEVER)?,
        }
        fields.serialize_field("Value", value)?;
        fields.serialize_field("Children", &self.node.children().map(|children| ChildrenOf(self, children)))?;
        fields.end()
    }
}

impl Serialize for ChildrenOf<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let Self(parent, children) = self;
        let own = children.iter().map(|(name, node)| (name.as_slice(), node));
        let mut map = serializer.serialize_map(None)?;
        for (name, node) in parent.cluster.map(|cluster| (CLUSTER, cluster)).into_iter().chain(own) {
            let name = str::from_utf8(name).map_err(|_| S::Error::custom(&parent.path))?;
            let path = format!("{}/{name}", parent.path.trim_end_matches('/'));
            map.serialize_entry(name, &Located { path, node, cluster: None })?;
        }
        map.end()
    }
}
