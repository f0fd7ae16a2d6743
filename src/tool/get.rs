//! Finds keys and their values, in key order.
//!
//! The db is in revision order and has no index, so each page of results costs one scan.

use std::collections::BTreeMap;

use super::Source;
use crate::error::{Error, Result};
use crate::format::v2;
use crate::member::{Member, Row};
use crate::version::Storage;

const PAGE_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Versions {
    /// What etcd would answer.
    #[default]
    Current,
    /// Every change that has not been compacted, deletions included.
    All,
    /// The keys that do not exist any more, each with its last value if that has not been compacted.
    Deleted,
}

#[derive(Clone, Default)]
pub struct Query {
    pub key: Vec<u8>,
    pub prefix: bool,
    pub revision: Option<i64>,
    pub versions: Versions,
    pub keys_only: bool,
    /// By default the store that holds data; where both do, v3.
    pub storage: Option<Storage>,
}

#[derive(Clone, Default)]
pub struct Entry {
    pub key: Vec<u8>,
    /// `None` for a deletion, a v2 directory, or when only keys were asked for.
    pub value: Option<Vec<u8>>,
    /// For a v2 key, its indexes.
    pub create_revision: i64,
    pub mod_revision: i64,
    pub version: i64,
    pub lease: i64,
    pub deleted_at: Option<i64>,
    pub directory: bool,
    pub expires: Option<jiff::Timestamp>,
}

/// Where an entry sorts: by key, and in a history by revision.
type Place = (Vec<u8>, i64, i64);

/// Hands `visit` the entries that match, a page at a time. All pages are of one revision, even beside a running etcd.
pub fn get(source: &Source, query: &Query, visit: impl FnMut(Vec<Entry>) -> Result<()>) -> Result<()> {
    get_in_pages_of(PAGE_BYTES, source, query, visit)
}

pub fn get_in_pages_of(
    page_bytes: usize,
    source: &Source,
    query: &Query,
    mut visit: impl FnMut(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let (mut query, mut from) = (query.clone(), Place::default());
    loop {
        let page = source.read(|member| {
            super::unapplied_tail(&member).filter(|_| from.0.is_empty()).inspect(|tail| tracing::warn!("{tail}"));
            let in_use = member.stores_in_use();
            if in_use == (true, true) && query.storage.is_none() {
                tracing::warn!("both stores hold data; this is v3's, and --storage etcd2 reads the other");
            }
            match *query.storage.get_or_insert(if in_use == (true, false) { Storage::Etcd2 } else { Storage::Etcd3 }) {
                Storage::Etcd2 => v2_page(&member.v2, &query),
                Storage::Etcd3 => v3_page(&member, &query, &from, page_bytes),
            }
        })?;
        visit(page.entries)?;
        let Some(next) = page.next else { return Ok(()) };
        (from, query.revision) = (next, Some(page.revision));
    }
}

#[derive(Default)]
struct Page {
    entries: Vec<Entry>,
    revision: i64,
    next: Option<Place>,
}

impl Query {
    fn matches(&self, key: &[u8]) -> bool {
        !key.is_empty() && if self.prefix { key.starts_with(&self.key) } else { key == self.key }
    }
}

fn v2_page(store: &v2::Store, query: &Query) -> Result<Page> {
    if query.revision.is_some() || query.versions != Versions::Current {
        return Err(Error::refused("the v2 store keeps no history")
            .hint("`migrate inspect --wal` lists the requests that are still in the WAL"));
    }
    // As the v2 API does, take `a/b/` for `/a/b`. A prefix keeps its last slash.
    let mut key: Vec<_> = v2::elements(&query.key).iter().flat_map(|name| [b"/", *name].concat()).collect();
    key.extend((query.prefix && query.key.ends_with(b"/")).then_some(b'/'));
    let query = Query { key, ..query.clone() };
    let mut entries = Vec::new();
    store.walk_keys(|key, node| {
        entries.extend(query.matches(key).then(|| Entry {
            key: key.into(),
            value: node.value().filter(|_| !query.keys_only).map(Vec::from),
            create_revision: node.created as i64,
            mod_revision: node.modified as i64,
            directory: node.value().is_none(),
            expires: node.expires,
            ..Entry::default()
        }));
    });
    entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    Ok(Page { entries, ..Page::default() })
}

fn v3_page(member: &Member, query: &Query, from: &Place, page_bytes: usize) -> Result<Page> {
    let revision = super::readable_revision(&member.v3.history, query.revision)?;
    let weight = |entry: &Entry| 2 * (size_of::<Entry>() + entry.key.len()) + entry.value.as_ref().map_or(0, Vec::len);
    let (mut found, mut bytes, mut next) = (BTreeMap::<Place, Entry>::new(), 0, None::<Place>);
    let take = |row: Row<'_>| {
        if row.rev.main > revision || !query.matches(row.kv.key) {
            return Ok(());
        }
        let rev = if query.versions == Versions::All { row.rev } else { Default::default() };
        let place = (row.kv.key.to_vec(), rev.main, rev.sub);
        if place < *from || next.as_ref().is_some_and(|next| place >= *next) {
            return Ok(());
        }
        let earlier = found.remove(&place).inspect(|earlier| bytes -= weight(earlier));
        let entry = if !row.tombstone {
            Entry {
                key: row.kv.key.into(),
                value: (!query.keys_only).then(|| row.kv.value.into()),
                create_revision: row.kv.create_revision,
                mod_revision: row.kv.mod_revision,
                version: row.kv.version,
                lease: row.kv.lease,
                ..Entry::default()
            }
        } else if query.versions == Versions::Current {
            return Ok(());
        } else {
            Entry { key: row.kv.key.into(), deleted_at: Some(row.rev.main), ..earlier.unwrap_or_default() }
        };
        bytes += weight(&entry);
        found.insert(place, entry);
        while bytes > page_bytes && found.len() > 1 {
            let (place, entry) = found.pop_last().expect("not empty");
            (bytes, next) = (bytes - weight(&entry), Some(place));
        }
        Ok(())
    };
    member.v3.history.for_each("reading keys", take)?;
    let wanted = |entry: &Entry| query.versions != Versions::Deleted || entry.deleted_at.is_some();
    Ok(Page { entries: found.into_values().filter(wanted).collect(), revision, next })
}
