//! Accounts for every page of a bbolt file.

use super::*;
use crate::error::{Error, Result};

/// What a sound file holds.
#[derive(Clone, Debug, Default)]
pub struct PageCensus {
    pub used: u64,
    pub free: u64,
    /// The bytes that no tree reaches, in order. They include the room that the file has for growth.
    pub unused: Vec<Range<u64>>,
    /// Damage that bbolt itself gets past.
    pub warnings: Vec<Error>,
}

impl Bolt {
    /// Checks that no page has two uses, and that a stored freelist names only unused ones.
    pub fn check_pages(&self) -> Result<PageCensus> {
        let mut census = PageCensus::default();
        for (page, _) in (0..).zip(self.metas()?).filter(|(_, meta)| meta.is_none()) {
            census.warnings.push(self.damaged(page, "is not a valid meta page; the other one is used"));
        }
        let mut taken = vec![false; self.meta.pages as usize];
        let mut take = |pages: Range<u64>| {
            for page in pages {
                match taken.get_mut(page as usize) {
                    Some(slot) if !*slot => *slot = true,
                    _ => return Err(self.damaged(page, "has two uses, so a write to one would destroy the other")),
                }
            }
            Ok(())
        };
        take(0..2)?;
        let buckets = self.buckets()?;
        for tree in std::iter::once(self.root_tree()).chain(buckets.iter().map(|bucket| self.tree(bucket))) {
            let tree = tree?;
            tree.branch_pages.iter().cloned().try_for_each(&mut take)?;
            tree.leaf_ids().try_for_each(|id| take(self.pages_of(id)?))?;
        }
        let mut listed_free = Vec::new();
        if self.meta.stores_freelist() {
            listed_free = self.freelist()?;
            take(self.pages_of(self.meta.freelist)?)?;
            listed_free.iter().try_for_each(|&page| take(page..page + 1))?;
        }
        census.used = taken.iter().filter(|taken| **taken).count() as u64 - listed_free.len() as u64;
        census.free = self.meta.pages - census.used;
        if self.meta.stores_freelist()
            && let Some(lost) = taken.iter().position(|taken| !taken)
        {
            census.warnings.push(self.damaged(lost as u64, "is neither in use nor on the freelist"));
        }
        listed_free.into_iter().for_each(|page| taken[page as usize] = false);
        taken.resize(taken.len().max(self.file_size.div_ceil(self.meta.page_size) as usize), false);
        let mut start = 0;
        for run in taken.chunk_by(|a, b| a == b) {
            let end = start + run.len() as u64 * self.meta.page_size;
            census.unused.extend((!run[0]).then_some(start..end));
            start = end;
        }
        Ok(census)
    }

    fn freelist(&self) -> Result<Vec<u64>> {
        let node = self.node(self.meta.freelist)?;
        let mut ids = node[HEADER..].as_chunks().0.iter().copied().map(u64::from_le_bytes);
        // A count that does not fit the header stands in the first slot.
        let count = match u16_at(&node, 10) {
            u16::MAX => ids.next().unwrap_or(0) as usize,
            count => count.into(),
        };
        if u16_at(&node, 8) != FREELIST_PAGE || count > ids.len() {
            return Err(self.damaged(self.meta.freelist, "is not a sound freelist"));
        }
        let among_pages = |id| {
            let beyond = || format!("lists page {id} as free, which the db does not have");
            (id < self.meta.pages).then_some(id).ok_or_else(|| self.damaged(self.meta.freelist, beyond()))
        };
        ids.take(count).map(among_pages).collect()
    }
}
