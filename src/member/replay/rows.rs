//! The rows that replay adds. They share the log's bytes, and are encoded only when a batch is asked for.

use std::borrow::Cow;

use bytes::Bytes;

use crate::error::Result;
use crate::format::record::{KeyValue, Rev};
use crate::member::history::{BATCH_BYTES, Batch, RowSource};

/// At most what a row takes in a db beyond its key and value: its element, its revision and its numbers.
const ROW_OVERHEAD: usize = 16 + Rev::LEN + 1 + 56;

pub enum Change {
    Put { created: i64, version: i64, lease: i64, value: Bytes },
    Delete,
}

#[derive(Default)]
struct Part {
    rows: Vec<(Rev, Bytes, Change)>,
    bytes: usize,
}

#[derive(Default)]
pub struct Rows(Vec<Part>);

impl Rows {
    pub fn push(&mut self, rev: Rev, key: Bytes, change: Change) {
        if self.0.last().is_none_or(|part| part.bytes >= BATCH_BYTES) {
            let rows = Vec::with_capacity(self.0.last().map_or(0, |part| part.rows.len() * 9 / 8));
            self.0.push(Part { rows, bytes: 0 });
        }
        let part = self.0.last_mut().expect("one was pushed");
        part.bytes += ROW_OVERHEAD + key.len() + if let Change::Put { value, .. } = &change { value.len() } else { 0 };
        part.rows.push((rev, key, change));
    }
}

impl RowSource for Rows {
    fn batches(&self) -> usize {
        self.0.len()
    }

    fn batch(&self, n: usize) -> Result<Cow<'_, Batch>> {
        let mut batch = Batch::with_capacity(self.0[n].bytes);
        for &(rev, ref key, ref change) in &self.0[n].rows {
            match *change {
                Change::Put { created, version, lease, ref value } => {
                    batch.put(
                        rev,
                        &KeyValue { key, create_revision: created, mod_revision: rev.main, version, value, lease },
                    );
                }
                Change::Delete => batch.delete(rev, key),
            }
        }
        Ok(Cow::Owned(batch))
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|part| part.bytes as u64).sum()
    }
}
