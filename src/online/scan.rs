//! Reads a range of keys page by page.

use std::fmt::{self, Display};

use etcd_client::GetOptions;
use tokio::task::block_in_place;
use tonic::Code;

use super::{Entry, Store, code};
use crate::client::request_failed;
use crate::error::Result;
use crate::format::record::prefix_end;
use crate::text::printable;

const PAGE_BYTES: usize = 4 << 20;
const FIRST_PAGE_KEYS: usize = 32;
const MAX_PAGE_KEYS: usize = 4096;

/// The keys under a prefix, or those of them that follow a given key.
#[derive(Clone, Debug)]
pub struct Range {
    prefix: Vec<u8>,
    start: Vec<u8>,
}

impl Range {
    /// The empty prefix covers every key.
    pub fn prefix(prefix: impl Into<Vec<u8>>) -> Self {
        let prefix = prefix.into();
        Self { start: prefix.clone(), prefix }
    }

    #[must_use]
    pub fn after(mut self, key: &[u8]) -> Self {
        self.start = self.start.max([key, &[0]].concat());
        self
    }

    fn is_empty(&self) -> bool {
        !self.start.starts_with(&self.prefix)
    }

    pub(super) fn start(&self) -> Vec<u8> {
        if self.start.is_empty() { vec![0] } else { self.start.clone() }
    }

    pub(super) fn end(&self) -> Vec<u8> {
        prefix_end(&self.prefix)
    }
}

impl Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.prefix.is_empty() {
            f.write_str("all keys")
        } else {
            write!(f, "the keys under {}", printable(&self.prefix))
        }
    }
}

/// Each page is read at the newest revision, so a compaction cannot break a scan.
pub struct Scan {
    store: Store,
    /// None after the last page.
    rest: Option<Range>,
    page_keys: usize,
    keys_only: bool,
}

impl Store {
    pub fn scan(&self, range: Range) -> Scan {
        let rest = (!range.is_empty()).then_some(range);
        Scan { store: self.clone(), rest, page_keys: FIRST_PAGE_KEYS, keys_only: false }
    }
}

impl Scan {
    /// Leaves every value empty. From 3.7 etcd then leaves out the lease too.
    #[must_use]
    pub fn keys_only(self, keys_only: bool) -> Self {
        Self { keys_only, ..self }
    }

    /// The next keys in order, a few megabytes of them; never an empty page.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Entry>>> {
        let Some(range) = self.rest.take() else { return Ok(None) };
        let mut reply = loop {
            let options = GetOptions::new().with_range(range.end()).with_limit(self.page_keys as i64);
            let options = if self.keys_only { options.with_keys_only() } else { options };
            match self.store.retry(|| async { self.store.kv().get(range.start(), Some(options.clone())).await }).await {
                // tonic's code for a reply that is too large.
                Err(cause) if code(&cause) == Some(Code::OutOfRange) && self.page_keys > 1 => {
                    self.page_keys = self.page_keys.div_ceil(8);
                }
                outcome => break outcome.map_err(|cause| request_failed(format!("read {range}"), &cause))?,
            }
        };
        let page: Vec<_> = reply.take_kvs().into_iter().map(Entry::from).collect();
        let Some(last) = page.last() else { return Ok(None) };
        self.rest = reply.more().then(|| range.after(&last.key));
        let bytes: usize = page.iter().map(|entry| entry.key.len() + entry.value.len()).sum();
        self.page_keys = (PAGE_BYTES * page.len() / bytes.max(1)).clamp(1, MAX_PAGE_KEYS.min(self.page_keys * 8));
        Ok(Some(page))
    }

    /// Calls `visit`, which may block, with each page. Needs a multi-threaded runtime.
    pub async fn each_page(mut self, mut visit: impl FnMut(&[Entry]) -> Result<()>) -> Result<()> {
        let mut next = self.next_page().await?;
        while let Some(page) = next {
            // The request goes out first, so that etcd prepares the next page while this one is visited.
            let (read, visited) = tokio::join!(biased; self.next_page(), async { block_in_place(|| visit(&page)) });
            visited?;
            next = read?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_ends_at_the_first_key_outside_its_prefix() {
        for (prefix, end) in [(&b"/a/"[..], &b"/a0"[..]), (b"a\xff\xff", b"b"), (b"\xff", b"\0"), (b"", b"\0")] {
            assert_eq!(Range::prefix(prefix).end(), end);
        }
    }

    #[test]
    fn resuming_never_leaves_the_prefix() {
        assert_eq!(Range::prefix("/b/").after(b"/a/x").start(), b"/b/");
        assert_eq!(Range::prefix("/b/").after(b"/b/x").start(), b"/b/x\0");
        assert!(Range::prefix("/b/").after(b"/c/x").is_empty());
    }
}
