//! One pass over a history that keeps a little about each key.

use std::borrow::Cow;

use crate::error::Result;
use crate::member::{Batch, History, Row};

pub type ByKey<T> = hashbrown::HashMap<Vec<u8>, T>;

/// Calls `measure` on each row, on all cores, then `fold` in revision order with its key's state.
///
/// Rows for which `measure` gives `None` are left out.
pub fn fold<T: Default + Send, M>(
    history: &History,
    activity: &str,
    measure: impl Fn(&Row<'_>) -> Option<M> + Sync,
    mut fold: impl FnMut(&mut T, &Row<'_>, M) + Send,
) -> Result<ByKey<T>> {
    let mut keys = ByKey::new();
    let measure_all = |batch: Cow<'_, Batch>| {
        let measures: Vec<_> = batch.rows().map(|row| measure(&row)).collect();
        Ok((batch.into_owned(), measures))
    };
    history.scan(activity, measure_all, |(batch, measures)| {
        for (row, measure) in batch.rows().zip(measures) {
            if let Some(measure) = measure {
                fold(keys.entry_ref(row.kv.key).or_default(), &row, measure);
            }
        }
        Ok(())
    })?;
    Ok(keys)
}
