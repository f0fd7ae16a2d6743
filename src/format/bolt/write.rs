//! Builds a bbolt file from sorted pairs, bottom up, writing each page once.

use super::*;
use crate::error::Result;

/// bbolt takes the page size from the file, whatever the machine's is.
const PAGE: usize = 4096;
const FREELIST: u64 = 2;
/// A leaf grows until it fills its last page well, but not beyond this unless one pair does.
const MAX_LEAF: usize = 8 * PAGE;

pub(super) fn push_header(out: &mut Vec<u8>, id: u64, flags: u16, count: usize, pages: usize) {
    out.extend(id.to_le_bytes());
    out.extend(flags.to_le_bytes());
    out.extend(u16::try_from(count).expect("nodes are cut long before").to_le_bytes());
    out.extend((pages as u32 - 1).to_le_bytes());
}

/// Nodes of one level of a tree, laid out in pages that have no numbers yet.
#[derive(Default)]
pub struct Leaves {
    pages: Vec<u8>,
    /// Each node's first key, and its offset in `pages`.
    nodes: Vec<(Vec<u8>, usize)>,
}

impl Leaves {
    /// Needs no [`Writer`], so many threads can do it at once.
    pub fn pack(pairs: &Pairs) -> Self {
        Self::pack_flagged(pairs, 0)
    }

    fn pack_flagged(pairs: &Pairs, flags: u32) -> Self {
        let sizes = pairs.iter().map(|(key, value)| ELEMENT + key.len() + value.len());
        let payload: usize = sizes.clone().sum();
        let mut leaves = Self { pages: Vec::with_capacity(payload + payload / 4 + PAGE), nodes: Vec::new() };
        let (mut first, mut size) = (0, HEADER);
        for (n, pair_size) in sizes.enumerate() {
            let slack = size.next_multiple_of(PAGE) - size;
            if n > first && pair_size > slack && (slack <= size / 16 || size + pair_size > MAX_LEAF) {
                leaves.push_leaf(pairs.slice(first..n), flags);
                (first, size) = (n, HEADER);
            }
            size += pair_size;
        }
        if !pairs.is_empty() {
            leaves.push_leaf(pairs.slice(first..pairs.len()), flags);
        }
        leaves
    }

    fn push_leaf<'a>(&mut self, pairs: impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone, flags: u32) {
        self.push_node(LEAF_PAGE, pairs.map(|(key, value)| (key, value, 0)), |offset, key, value, _| {
            let fields = [flags, offset, key, value].map(u32::to_le_bytes);
            fields.as_flattened().try_into().expect("four words")
        });
    }

    fn push_branch(&mut self, children: &[(Vec<u8>, u64)]) {
        self.push_node(BRANCH_PAGE, children.iter().map(|(key, id)| (&key[..], &[][..], *id)), |offset, key, _, id| {
            (u128::from(id) << 64 | u128::from(key) << 32 | u128::from(offset)).to_le_bytes()
        });
    }

    /// `element` is given the key's offset, the key's and the value's sizes, and the child.
    fn push_node<'a>(
        &mut self,
        flags: u16,
        items: impl ExactSizeIterator<Item = (&'a [u8], &'a [u8], u64)> + Clone,
        element: impl Fn(u32, u32, u32, u64) -> [u8; ELEMENT],
    ) {
        let start = self.pages.len();
        let size = HEADER + items.clone().map(|(key, value, _)| ELEMENT + key.len() + value.len()).sum::<usize>();
        self.nodes.push((items.clone().next().map_or_default(|(key, ..)| key.into()), start));
        push_header(&mut self.pages, 0, flags, items.len(), size.div_ceil(PAGE));
        let mut offset = items.len() * ELEMENT;
        for (key, value, child) in items.clone() {
            self.pages.extend(element(offset as u32, key.len() as u32, value.len() as u32, child));
            offset = offset + key.len() + value.len() - ELEMENT;
        }
        for (key, value, _) in items {
            self.pages.extend_from_slice(key);
            self.pages.extend_from_slice(value);
        }
        self.pages.resize(start + size.next_multiple_of(PAGE), 0);
    }
}

/// Writes one bucket after another through `write_at(offset, bytes)`. Until [`Writer::finish`] the file is no db.
pub struct Writer<W> {
    write_at: W,
    next_page: u64,
    /// The first key and page of each node of the level that is being written.
    level: Vec<(Vec<u8>, u64)>,
    roots: Vec<(Vec<u8>, u64)>,
}

impl<W: FnMut(u64, &[u8]) -> Result<()>> Writer<W> {
    pub fn new(write_at: W) -> Self {
        Self { write_at, next_page: FREELIST + 1, level: Vec::new(), roots: Vec::new() }
    }

    /// Adds leaves to the current bucket. Their keys must lie above all that it has.
    pub fn append(&mut self, Leaves { mut pages, nodes }: Leaves) -> Result<()> {
        for (first_key, offset) in nodes {
            let id = self.next_page + (offset / PAGE) as u64;
            pages[offset..offset + 8].copy_from_slice(&id.to_le_bytes());
            self.level.push((first_key, id));
        }
        if !pages.is_empty() {
            (self.write_at)(self.next_page * PAGE as u64, &pages)?;
        }
        self.next_page += (pages.len() / PAGE) as u64;
        Ok(())
    }

    /// Gives the leaves appended since the last bucket a name.
    pub fn end_bucket(&mut self, name: &[u8]) -> Result<()> {
        let root = self.write_branches()?;
        self.roots.push((name.into(), root));
        Ok(())
    }

    fn write_branches(&mut self) -> Result<u64> {
        if self.level.is_empty() {
            let mut empty = Leaves::default();
            empty.push_leaf(std::iter::empty(), 0);
            self.append(empty)?;
        }
        while self.level.len() > 1 {
            let children = std::mem::take(&mut self.level);
            let mut branches = Leaves::default();
            let (mut first, mut size) = (0, HEADER);
            for (n, (key, _)) in children.iter().enumerate() {
                // bbolt asserts, when it rebalances, that a branch has two children.
                if size + ELEMENT + key.len() > PAGE && n - first >= 2 && children.len() - n >= 2 {
                    branches.push_branch(&children[first..n]);
                    (first, size) = (n, HEADER);
                }
                size += ELEMENT + key.len();
            }
            branches.push_branch(&children[first..]);
            self.append(branches)?;
        }
        Ok(self.level.pop().expect("one node is left").1)
    }

    /// Returns the file's size.
    pub fn finish(mut self) -> Result<u64> {
        self.roots.sort();
        let mut buckets = Pairs::default();
        for (name, root) in &self.roots {
            buckets.push(name, [*root, 0].map(u64::to_le_bytes).as_flattened());
        }
        self.append(Leaves::pack_flagged(&buckets, BUCKET_ELEMENT))?;
        let root = self.write_branches()?;

        let meta = Meta { page_size: PAGE as u64, root, freelist: FREELIST, pages: self.next_page, transaction: 0 };
        let mut head = [meta.encode(0), Meta { transaction: 1, ..meta }.encode(1)].concat();
        // Empty, but stored: etcd 3.0 panics on a file without one.
        push_header(&mut head, FREELIST, FREELIST_PAGE, 0, 1);
        head.resize(3 * PAGE, 0);
        (self.write_at)(0, &head)?;
        Ok(self.next_page * PAGE as u64)
    }
}
