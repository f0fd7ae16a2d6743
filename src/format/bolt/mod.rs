//! bbolt files (`go.etcd.io/bbolt`, `internal/common`): B+trees in pages, all little-endian.
//!
//! ```text
//! page      u64 id, u16 flags, u16 count, u32 further pages; then count elements; then their bytes
//! branch    u32 offset of the key from this element, u32 key size, u64 child page
//! leaf      u32 flags, u32 offset of the key from this element, u32 key size, u32 value size
//! meta      pages 0 and 1; the valid one with the higher transaction id counts
//! bucket    a value of the root tree: u64 root page, u64 sequence; with root 0 its one leaf follows
//! ```

mod check;
mod read;
mod write;

use std::ops::Range;

pub use check::PageCensus;
pub use read::{Bolt, Bucket, Tree};
pub use write::{Leaves, Writer};

const HEADER: usize = 16;
const ELEMENT: usize = 16;
const BUCKET_HEADER: usize = 16;

const BRANCH_PAGE: u16 = 0x01;
const LEAF_PAGE: u16 = 0x02;
const META_PAGE: u16 = 0x04;
const FREELIST_PAGE: u16 = 0x10;
const BUCKET_ELEMENT: u32 = 1;

const MAGIC: u32 = 0xED0C_DAED;
const FORMAT_VERSION: u32 = 2;
const NO_FREELIST: u64 = u64::MAX;

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(*bytes[at..].first_chunk().expect("the caller checked the length"))
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the caller checked the length"))
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the caller checked the length"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meta {
    pub page_size: u64,
    root: u64,
    freelist: u64,
    /// Pages in use or free. The file is usually longer.
    pub pages: u64,
    pub transaction: u64,
}

impl Meta {
    const LEN: usize = HEADER + 64;

    /// FNV-1a of the fields before it.
    fn checksum(page: &[u8]) -> u64 {
        let fields = &page[HEADER..Self::LEN - 8];
        fields.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
    }

    fn parse(page: &[u8; Self::LEN]) -> Option<Self> {
        let fields = &page[HEADER..];
        let meta = Self {
            page_size: u32_at(fields, 8).into(),
            root: u64_at(fields, 16),
            freelist: u64_at(fields, 32),
            pages: u64_at(fields, 40),
            transaction: u64_at(fields, 48),
        };
        let ours = u32_at(fields, 0) == MAGIC && u32_at(fields, 4) == FORMAT_VERSION;
        let sane = meta.page_size.is_power_of_two() && (512..=1 << 20).contains(&meta.page_size);
        (ours && sane && u64_at(fields, 56) == Self::checksum(page)).then_some(meta)
    }

    fn encode(&self, id: u64) -> Vec<u8> {
        let mut page = Vec::new();
        write::push_header(&mut page, id, META_PAGE, 0, 1);
        page.extend([MAGIC, FORMAT_VERSION, self.page_size as u32, 0].map(u32::to_le_bytes).as_flattened());
        page.extend([self.root, 0, self.freelist, self.pages, self.transaction].map(u64::to_le_bytes).as_flattened());
        page.extend(Self::checksum(&page).to_le_bytes());
        page.resize(self.page_size as usize, 0);
        page
    }

    pub fn stores_freelist(&self) -> bool {
        self.freelist != NO_FREELIST
    }
}

/// Keys and values, in order, in one buffer.
#[derive(Clone, Default)]
pub struct Pairs {
    bytes: Vec<u8>,
    /// Where each key starts, its value starts, and its value ends.
    spans: Vec<[usize; 3]>,
}

impl Pairs {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), spans: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The size of the buffer, which after a read also holds the pages' slack.
    pub fn buffer_len(&self) -> usize {
        self.bytes.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> + ExactSizeIterator + Clone {
        self.slice(0..self.len())
    }

    fn slice(
        &self,
        range: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> + ExactSizeIterator + Clone {
        self.spans[range].iter().map(|&[key, value, end]| (&self.bytes[key..value], &self.bytes[value..end]))
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        self.push_with(|out| out.extend_from_slice(key), |out| out.extend_from_slice(value));
    }

    /// Adds a pair that is encoded straight into the buffer.
    pub fn push_with(&mut self, key: impl FnOnce(&mut Vec<u8>), value: impl FnOnce(&mut Vec<u8>)) {
        let key_start = self.bytes.len();
        key(&mut self.bytes);
        let value_start = self.bytes.len();
        value(&mut self.bytes);
        self.spans.push([key_start, value_start, self.bytes.len()]);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&[u8], &[u8]) -> bool) {
        self.spans.retain(|&[key, value, end]| keep(&self.bytes[key..value], &self.bytes[value..end]));
    }
}
