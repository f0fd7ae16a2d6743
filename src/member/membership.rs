//! Who is in the cluster, and the cluster version. etcd keeps two copies: in the v2 store and in the db.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::format::raft::{ConfChange, ConfChangeKind, ConfState, Id};
use crate::format::v2::{Content, Node};
use crate::version::{Feature, Minor};

/// A member as the cluster knows it, with the names of etcd's JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub id: u64,
    #[serde(rename = "peerURLs", deserialize_with = "list_or_null")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner", skip_serializing_if = "std::ops::Not::not")]
    pub learner: bool,
    /// Empty until the member has run.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(rename = "clientURLs", deserialize_with = "list_or_null", skip_serializing_if = "Vec::is_empty")]
    pub client_urls: Vec<String>,
}

fn list_or_null<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub members: BTreeMap<Id, Peer>,
    pub removed: BTreeSet<Id>,
    /// `None` until a leader has decided it.
    pub version: Option<Minor>,
}

impl Membership {
    pub fn conf_state(&self) -> ConfState {
        let ids = |learner| self.members.values().filter(|peer| peer.learner == learner).map(|peer| peer.id).collect();
        ConfState { voters: ids(false), learners: ids(true) }
    }

    /// Reads the v2 store's `/0`. `None` if it is not as etcd writes it.
    pub(super) fn from_v2(cluster: &Node) -> Option<Self> {
        let listed = |name: &[u8]| cluster.get(&[name]).and_then(Node::children).into_iter().flatten();
        let mut membership = Self::default();
        for (id, node) in listed(b"members") {
            let id = Id::from_hex(id)?;
            let part = |node: &Node| serde_json::from_slice::<Peer>(node.value()?).ok();
            let Peer { peer_urls, learner, .. } = part(node.get(&[b"raftAttributes"])?)?;
            let attributes = node.get(&[b"attributes"]).map_or(Some(Peer::default()), part)?;
            membership.members.insert(id, Peer { id: id.0, peer_urls, learner, ..attributes });
        }
        membership.removed = listed(b"removed_members").map(|(id, _)| Id::from_hex(id)).collect::<Option<_>>()?;
        if let Some(version) = cluster.get(&[b"version"]) {
            membership.version = Some(str::from_utf8(version.value()?).ok()?.parse().ok()?);
        }
        Some(membership)
    }

    pub(super) fn to_v2(&self, index: u64) -> Node {
        let mut cluster = Node::dir(0);
        let mut set = |dir: &[&[u8]], name: &str, value: String| {
            let file = Node::new(index, Content::File(value.into()));
            cluster.make_dirs(dir, index).expect("only directories lie on the way").insert(name.into(), file);
        };
        for (id, peer) in &self.members {
            let id = id.to_string();
            let dir: [&[u8]; 2] = [b"members", id.as_bytes()];
            let mut raft = serde_json::json!({ "peerURLs": peer.peer_urls });
            if peer.learner {
                raft["isLearner"] = true.into();
            }
            set(&dir, "raftAttributes", raft.to_string());
            if !peer.name.is_empty() || !peer.client_urls.is_empty() {
                set(
                    &dir,
                    "attributes",
                    serde_json::json!({ "name": peer.name, "clientURLs": peer.client_urls }).to_string(),
                );
            }
        }
        self.removed.iter().for_each(|id| set(&[b"removed_members"], &id.to_string(), String::new()));
        self.version.inspect(|version| set(&[], "version", version.stored()));
        cluster
    }

    /// Applies a change as `ValidateConfigurationChange` allows it. Returns the number of writes to the v2 store that
    /// etcd makes for it, or `None` if the change is unreadable.
    pub(super) fn apply(&mut self, change: &ConfChange) -> Option<u64> {
        #[derive(Deserialize)]
        struct Promotion {
            #[serde(default, rename = "isPromote")]
            promotes: bool,
        }
        let id = Id(change.member_id);
        let kind = ConfChangeKind::try_from(change.kind).ok()?;
        if self.removed.contains(&id) {
            return Some(0);
        }
        if kind == ConfChangeKind::Remove {
            let known = self.members.remove(&id).is_some();
            self.removed.extend(known.then_some(id));
            return Some(2 * u64::from(known));
        }
        let peer: Peer = serde_json::from_slice(&change.context).ok()?;
        let Promotion { promotes } = serde_json::from_slice(&change.context).ok()?;
        let others = self.members.iter().filter(|(other, _)| **other != id);
        let url_taken = others.flat_map(|(_, other)| &other.peer_urls).any(|url| peer.peer_urls.contains(url));
        let one_learner_too_many = peer.learner
            && self.members.values().any(|other| other.learner)
            && !self.version.is_some_and(|version| version.has(Feature::ManyLearners));
        match (kind, self.members.get_mut(&id)) {
            (ConfChangeKind::Update, Some(known)) if !url_taken => known.peer_urls = peer.peer_urls,
            (ConfChangeKind::Add, Some(known)) if promotes && known.learner => known.learner = false,
            (ConfChangeKind::Add | ConfChangeKind::AddLearner, None)
                if !promotes && !url_taken && !one_learner_too_many =>
            {
                self.members.insert(id, Peer { id: id.0, ..peer });
            }
            _ => return Some(0),
        }
        Some(1)
    }

    /// Records what a member says of itself when it starts. False if it is no member.
    pub(super) fn publish(&mut self, id: Id, name: &str, client_urls: &[String]) -> bool {
        let peer = self.members.get_mut(&id);
        peer.map(|peer| (peer.name, peer.client_urls) = (name.into(), client_urls.into())).is_some()
    }
}
