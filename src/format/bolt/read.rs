//! Reads a bbolt file, trusting none of its lengths or pointers.
//!
//! Pages are read rather than mapped: memory then stays bounded, and a failing disk or a shrinking file is an error
//! rather than a signal.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::*;
use crate::error::{Error, IoContext, Result};

/// Far above any real tree: with two children to a branch it would hold 2^64 leaves.
const MAX_DEPTH: usize = 64;
/// A leaf with at most this many pages before the next is read with all of them, in one call.
const SMALL_ROOM: u64 = 8;

pub struct Bolt {
    file: File,
    pub path: PathBuf,
    pub meta: Meta,
    pub file_size: u64,
}

pub struct Bucket {
    pub name: Vec<u8>,
    value: Vec<u8>,
}

struct Leaf {
    id: u64,
    /// Pages up to the next leaf in the file: a bound on its size that is known without reading it.
    room: u64,
    /// The key that its parent has for it, in [`Tree::keys`].
    first_key: Range<usize>,
}

/// Where a bucket's leaves are, in key order.
#[derive(Default)]
pub struct Tree {
    leaves: Vec<Leaf>,
    keys: Vec<u8>,
    inline: Option<Vec<u8>>,
    holds_buckets: bool,
    pub(super) branch_pages: Vec<Range<u64>>,
}

impl Tree {
    pub fn leaf_count(&self) -> usize {
        self.leaves.len() + usize::from(self.inline.is_some())
    }

    pub(super) fn leaf_ids(&self) -> impl Iterator<Item = u64> {
        self.leaves.iter().map(|leaf| leaf.id)
    }

    /// For each leaf, a bound on the pages that it takes.
    pub fn leaf_pages(&self) -> impl Iterator<Item = u64> {
        self.leaves.iter().map(|leaf| leaf.room)
    }

    fn first_key(&self, leaf: usize) -> Option<&[u8]> {
        self.leaves.get(leaf).map(|leaf| &self.keys[leaf.first_key.clone()])
    }
}

/// Both meta pages, each `None` if it is not valid.
fn read_metas(file: &File, path: &Path) -> Result<[Option<Meta>; 2]> {
    let at = |offset| {
        let mut page = [0; Meta::LEN];
        file.read_at(&mut page, offset).cannot("read", path).map(|_| Meta::parse(&page))
    };
    let first = at(0)?;
    // Where the second lies depends on the page size, which a damaged first one does not tell.
    for size in first.map_or(vec![4096, 8192, 16384, 32768, 65536], |meta| vec![meta.page_size]) {
        if let Some(second) = at(size)?.filter(|meta| meta.page_size == size) {
            return Ok([first, Some(second)]);
        }
    }
    Ok([first, None])
}

impl Bolt {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).cannot("open", path)?;
        let meta = read_metas(&file, path)?.into_iter().flatten().max_by_key(|meta| meta.transaction);
        let meta = meta.ok_or_else(|| Error::damaged(path, 0, "it has no valid meta page, so it may not be a db"))?;
        let file_size = file.metadata().cannot("examine", path)?.len();
        let needed = meta.pages.saturating_mul(meta.page_size);
        if file_size < needed {
            return Err(Error::damaged(path, file_size, format!("it is cut short; it should have {needed} bytes")));
        }
        Ok(Self { file, path: path.into(), meta, file_size })
    }

    pub(super) fn metas(&self) -> Result<[Option<Meta>; 2]> {
        read_metas(&self.file, &self.path)
    }

    /// Whether no transaction has been committed since it was opened, so that no page read so far was reused.
    pub fn is_unchanged(&self) -> Result<bool> {
        Ok(self.metas()?.iter().flatten().all(|meta| meta.transaction <= self.meta.transaction))
    }

    pub(super) fn damaged(&self, page: u64, what: impl std::fmt::Display) -> Error {
        Error::damaged(&self.path, page.saturating_mul(self.meta.page_size), format!("page {page} {what}"))
    }

    /// The error for a value that is not what its bucket should hold.
    pub fn damaged_value(&self, tree: &Tree, key: &[u8], what: impl std::fmt::Display) -> Error {
        let leaf = tree.leaves.partition_point(|leaf| tree.keys[leaf.first_key.clone()] <= *key);
        self.damaged(tree.leaves.get(leaf.saturating_sub(1)).map_or(self.meta.root, |leaf| leaf.id), what)
    }

    fn append_pages(&self, first: u64, count: u64, out: &mut Vec<u8>) -> Result<()> {
        if first < 2 || first.saturating_add(count) > self.meta.pages {
            return Err(self.damaged(first, "is pointed to, but is not among the db's pages"));
        }
        let start = out.len();
        out.resize(start + (count * self.meta.page_size) as usize, 0);
        self.file.read_exact_at(&mut out[start..], first * self.meta.page_size).cannot("read", &self.path)
    }

    /// How many pages the node with this header takes, given that it has `room` for so many.
    fn extent(&self, id: u64, header: &[u8], room: u64) -> Result<u64> {
        let pages = u64::from(u32_at(header, 12)) + 1;
        if u64_at(header, 0) != id {
            Err(self.damaged(id, "does not carry its own number"))
        } else if pages > room {
            Err(self.damaged(id, "runs into another page, or past the end"))
        } else {
            Ok(pages)
        }
    }

    /// The pages that the node at `id` takes.
    pub(super) fn pages_of(&self, id: u64) -> Result<Range<u64>> {
        let mut header = [0; HEADER];
        self.file.read_exact_at(&mut header, id * self.meta.page_size).cannot("read", &self.path)?;
        Ok(id..id + self.extent(id, &header, self.meta.pages - id)?)
    }

    pub(super) fn node(&self, id: u64) -> Result<Vec<u8>> {
        let mut node = Vec::new();
        self.append_node(id, self.meta.pages.saturating_sub(id), &mut node)?;
        Ok(node)
    }

    fn append_node(&self, id: u64, room: u64, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        self.append_pages(id, 1, out)?;
        match self.extent(id, &out[start..], room)? {
            1 => Ok(()),
            pages => self.append_pages(id + 1, pages - 1, out),
        }
    }

    pub(super) fn root_tree(&self) -> Result<Tree> {
        Ok(Tree { holds_buckets: true, ..self.tree_at(self.meta.root)? })
    }

    pub fn buckets(&self) -> Result<Vec<Bucket>> {
        let pairs = self.read_all(&self.root_tree()?)?;
        Ok(pairs.iter().map(|(name, value)| Bucket { name: name.into(), value: value.into() }).collect())
    }

    /// Reads a bucket's branches, and none of its leaves but the first.
    pub fn tree(&self, bucket: &Bucket) -> Result<Tree> {
        match bucket.value.split_at_checked(BUCKET_HEADER) {
            Some((header, _)) if u64_at(header, 0) != 0 => self.tree_at(u64_at(header, 0)),
            Some((_, leaf)) if leaf.len() >= HEADER => Ok(Tree { inline: Some(leaf.into()), ..Tree::default() }),
            _ => Err(self.damaged(self.meta.root, "has a bucket that is cut short")),
        }
    }

    fn tree_at(&self, root: u64) -> Result<Tree> {
        let mut tree = Tree { leaves: vec![Leaf { id: root, room: 0, first_key: 0..0 }], ..Tree::default() };
        let mut branch_pages = HashSet::new();
        // All leaves lie at one depth, so the first page of a level tells what the level is.
        for depth in 0.. {
            if u16_at(&self.node(tree.leaves[0].id)?, 8) != BRANCH_PAGE {
                break;
            }
            tree.keys.clear();
            for Leaf { id, .. } in std::mem::take(&mut tree.leaves) {
                let node = self.node(id)?;
                let pages = id..id + node.len() as u64 / self.meta.page_size;
                if depth == MAX_DEPTH || !pages.clone().all(|page| branch_pages.insert(page)) {
                    return Err(self.damaged(id, "is reached twice: the tree has a cycle"));
                }
                tree.branch_pages.push(pages);
                push_children(&node, &mut tree).ok_or_else(|| self.damaged(id, "is not a sound branch"))?;
            }
        }
        let mut by_position: Vec<_> = tree.leaves.iter_mut().collect();
        by_position.sort_unstable_by_key(|leaf| leaf.id);
        let mut next = self.meta.pages;
        for leaf in by_position.into_iter().rev() {
            if leaf.id >= next {
                return Err(self.damaged(leaf.id, "is pointed to twice, or is not among the db's pages"));
            }
            (leaf.room, next) = (next - leaf.id, leaf.id);
        }
        Ok(tree)
    }

    pub fn read_all(&self, tree: &Tree) -> Result<Pairs> {
        self.read(tree, 0..tree.leaf_count())
    }

    /// The pairs of a run of leaves, checked to be in order and where their branches say.
    pub fn read(&self, tree: &Tree, run: Range<usize>) -> Result<Pairs> {
        if let Some(leaf) = &tree.inline {
            let mut pairs = Pairs { bytes: leaf.clone(), spans: Vec::new() };
            let sound = index_leaf(&mut pairs, 0..leaf.len(), false, &[], None);
            return sound.map(|()| pairs).ok_or_else(|| self.damaged(self.meta.root, "has an unsound inline bucket"));
        }
        let page_size = self.meta.page_size as usize;
        let leaves = &tree.leaves[run.clone()];
        let mut pairs = Pairs::with_capacity(leaves.iter().map(|l| l.room.min(32) as usize * page_size).sum());
        let mut position = run.start;
        let adjacent = |a: &Leaf, b: &Leaf| a.id + a.room == b.id && a.room.max(b.room) <= SMALL_ROOM;
        for group in leaves.chunk_by(adjacent) {
            let (first, start) = (&group[0], pairs.bytes.len());
            if first.room > SMALL_ROOM {
                self.append_node(first.id, first.room, &mut pairs.bytes)?;
            } else {
                self.append_pages(first.id, group.iter().map(|leaf| leaf.room).sum(), &mut pairs.bytes)?;
            }
            for leaf in group {
                let at = start + (leaf.id - first.id) as usize * page_size;
                let end = at + self.extent(leaf.id, &pairs.bytes[at..], leaf.room)? as usize * page_size;
                let (from, below) = (&tree.keys[leaf.first_key.clone()], tree.first_key(position + 1));
                index_leaf(&mut pairs, at..end, tree.holds_buckets, from, below)
                    .ok_or_else(|| self.damaged(leaf.id, "is not a sound leaf, or its keys are out of order"))?;
                position += 1;
            }
        }
        Ok(pairs)
    }
}

/// Where the first key begins. bbolt leaves no gaps from there on, so a wrong count or length shows as one.
fn table_end(node: &[u8]) -> usize {
    HEADER + usize::from(u16_at(node, 10)) * ELEMENT
}

/// The elements of a node, with their offsets.
fn elements(node: &[u8], flags: u16) -> Option<impl Iterator<Item = (usize, &[u8; ELEMENT])>> {
    let table = node.get(HEADER..table_end(node))?;
    (u16_at(node, 8) == flags).then(|| (HEADER..).step_by(ELEMENT).zip(table.as_chunks().0))
}

fn push_children(branch: &[u8], tree: &mut Tree) -> Option<()> {
    let mut free_from = Some(table_end(branch)).filter(|end| *end > HEADER)?;
    for (at, element) in elements(branch, BRANCH_PAGE)? {
        let start = Some(at + u32_at(element, 0) as usize).filter(|start| *start == free_from)?;
        let key = branch.get(start..start + u32_at(element, 4) as usize)?;
        if tree.leaves.last().is_some_and(|before| tree.keys[before.first_key.clone()] >= *key) {
            return None;
        }
        free_from = start + key.len();
        let first_key = tree.keys.len()..tree.keys.len() + key.len();
        tree.keys.extend_from_slice(key);
        tree.leaves.push(Leaf { id: u64_at(element, 8), room: 0, first_key });
    }
    Some(())
}

/// Adds the spans of the leaf at `place` in the buffer, whose keys must ascend from `from` and stay below `below`.
fn index_leaf(pairs: &mut Pairs, place: Range<usize>, buckets: bool, from: &[u8], below: Option<&[u8]>) -> Option<()> {
    let leaf = &pairs.bytes[place.clone()];
    let mut free_from = table_end(leaf);
    let mut previous = None;
    for (at, element) in elements(leaf, LEAF_PAGE)? {
        let key_start = Some(at + u32_at(element, 4) as usize).filter(|start| *start == free_from)?;
        let value_start = key_start + u32_at(element, 8) as usize;
        free_from = Some(value_start + u32_at(element, 12) as usize).filter(|end| *end <= leaf.len())?;
        let key = &leaf[key_start..value_start];
        let in_order = previous.map_or(from <= key, |previous| previous < key);
        if !in_order || key.is_empty() || u32_at(element, 0) != if buckets { BUCKET_ELEMENT } else { 0 } {
            return None;
        }
        previous = Some(key);
        pairs.spans.push([key_start, value_start, free_from].map(|offset| place.start + offset));
    }
    match previous {
        Some(last) => below.is_none_or(|below| last < below).then_some(()),
        // Only a tree's one leaf can be empty.
        None => (from.is_empty() && below.is_none()).then_some(()),
    }
}
