//! The audit and the rewrite of a running cluster.

use std::num::NonZeroU32;

use tokio::task::block_in_place;

use super::census::{Census, Version};
use super::keyring::{Keyring, Pair};
use super::survey::Survey;
use super::watch::Past;
use super::{Rewritten, Status, no_objects};
use crate::client::Connection;
use crate::error::{Error, Kind, Result};
use crate::kubernetes::resource::DataPrefix;
use crate::online::{Edit, Entry, Range, Rewriter, Store, room};
use crate::progress::Progress;
use crate::text::{count, printable};

/// Each rewritten value is an event for every watcher of its resource.
pub const DEFAULT_RATE: u32 = 10_000;
const MAX_PASSES: usize = 3;

#[derive(Clone)]
pub struct Options {
    /// Values a second.
    pub rate: Option<NonZeroU32>,
    /// Goes ahead with no sign that the API servers hold the key.
    pub force: bool,
    /// Also seals again what is under the first provider already.
    pub all: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { rate: NonZeroU32::new(DEFAULT_RATE), force: false, all: false }
    }
}

pub async fn status(connection: &Connection, prefix: &DataPrefix, keyring: Option<&Keyring>) -> Result<Status> {
    let store = Store::connect(connection).await?;
    let mut past = Past::new(connection.connect().await?).await?;
    let mut census = Census::default();
    each_page(&store, Range::prefix(""), |page| {
        page.iter().for_each(|entry| past.weigh(entry));
        let live =
            page.iter().map(|it| Version { key: &it.key, value: &it.value, revision: it.mod_revision, live: true });
        census.merge(Census::of(&live.collect::<Vec<_>>(), prefix, keyring)?);
        Ok(())
    })
    .await?;
    if past.is_too_large() {
        return Ok(Status::new(census, prefix, keyring)?.without_history());
    }
    let (_, revision) = store.get(prefix.as_str().as_bytes()).await?;
    census.merge(past.census(revision, |versions| block_in_place(|| Census::of(versions, prefix, keyring))).await?);
    Status::new(census, prefix, keyring)
}

/// Puts every live value under the first provider. Success means that a scan begun after the last write found no other.
///
/// Needs a multi-threaded runtime. The store itself records the progress, so a second run does only what is left.
pub async fn rewrite(connection: &Connection, keyring: &Keyring, options: &Options) -> Result<Rewritten> {
    let (store, first) = prepare(connection, keyring, options).await?;
    let progress = Progress::new("rewriting", if options.all { first.under[1..].iter().sum() } else { first.stale });
    let mut rekey = Rekey { keyring, options, start: first.newest_revision, rewritten: 0, progress };
    let outcome = passes(&store, first, &mut rekey).await;
    let last = outcome.map_err(|error| {
        let done =
            format!("The run stopped after rewriting {}; a new run does the rest.", count(rekey.rewritten, "value"));
        Error { kind: Kind::Failed, ..error }.note(done)
    })?;
    let mut result = Rewritten::new(keyring, rekey.rewritten, &last.under);
    if last.of_unknown_age > 0 && !options.all {
        let advice = "KMS v1 values do not show which key of the KMS they are under; after rotating that, pass --all";
        result.warnings.push(advice.into());
    }
    Ok(result)
}

/// Fails as [`rewrite`] would before its first write, and changes nothing.
pub async fn check(connection: &Connection, keyring: &Keyring, options: &Options) -> Result<()> {
    prepare(connection, keyring, options).await.map(drop)
}

async fn prepare(connection: &Connection, keyring: &Keyring, options: &Options) -> Result<(Store, Survey)> {
    block_in_place(|| keyring.probe_writers())?;
    let store = Store::connect(connection).await?.with_rate(options.rate);
    let first = survey(&store, keyring).await?;
    if first.newest_revision == 0 && store.count(&Range::prefix("")).await? > 0 {
        return Err(no_objects(keyring.prefix()));
    }
    if !options.force {
        first.confirm_writers(keyring)?;
    }
    let needed = first.stale_cost + if options.all { first.encrypted_cost } else { 0 };
    room::check(&store, needed).await?;
    Ok((store, first))
}

async fn passes(store: &Store, mut found: Survey, rekey: &mut Rekey<'_>) -> Result<Survey> {
    if rekey.options.all {
        found.stale_folders.append(&mut found.encrypted_folders);
    }
    for _ in 0..MAX_PASSES {
        if found.stale_folders.is_empty() {
            break;
        }
        for folder in found.stale_folders {
            store.rewrite(store.scan(Range::prefix(folder)), rekey, None).await?;
        }
        found = survey(store, rekey.keyring).await?;
    }
    // What the API servers have written under a KMS's newer key would have looked stale, and been moved to the older.
    block_in_place(|| rekey.keyring.probe_writers())?;
    match found.stale {
        0 => Ok(found),
        stale => Err(still_writing(&count(stale, "value"))),
    }
}

fn still_writing(what: &str) -> Error {
    Error::failed(format!("an API server is not writing with the first provider: it has just written {what}"))
        .hint("run every API server with this configuration, then run the same command again")
}

async fn survey(store: &Store, keyring: &Keyring) -> Result<Survey> {
    let mut survey = Survey::new(keyring);
    each_page(store, Range::prefix(keyring.prefix().as_str()), |page| {
        keyring.read_objects(&pairs(page))?.iter().for_each(|(n, reading)| survey.add(keyring, &page[*n], reading));
        Ok(())
    })
    .await?;
    Ok(survey)
}

async fn each_page(store: &Store, range: Range, mut visit: impl FnMut(&[Entry]) -> Result<()>) -> Result<()> {
    let progress = Progress::new("scanning", store.count(&range).await?);
    store.scan(range).each_page(|page| visit(page).map(|()| progress.advance(page.len() as u64))).await
}

fn pairs(entries: &[Entry]) -> Vec<Pair<'_>> {
    entries.iter().map(|entry| (entry.key.as_slice(), entry.value.as_slice())).collect()
}

struct Rekey<'a> {
    keyring: &'a Keyring,
    options: &'a Options,
    /// Whatever is newer was written during this run.
    start: i64,
    rewritten: u64,
    progress: Progress,
}

impl Rewriter for Rekey<'_> {
    fn edit(&mut self, entries: &[Entry]) -> Result<Vec<Edit>> {
        let values = pairs(entries);
        let readings = self.keyring.read_objects(&values)?;
        let is_new = |n: usize| entries[n].mod_revision > self.start;
        let dissent = readings.iter().find(|(n, reading)| is_new(*n) && reading.slot != reading.writer());
        if let Some((n, _)) = dissent.filter(|_| !self.options.force) {
            return Err(still_writing(&printable(&entries[*n].key)));
        }
        let new = self.keyring.reseal(&values, &readings, |n, _| self.options.all && !is_new(n))?;
        let edit = |(entry, new): (_, Option<_>)| new.map_or_else(Edit::default, |new| Edit::replace(entry, new));
        Ok(entries.iter().zip(new).map(edit).collect())
    }

    fn committed(&mut self, edits: &[(Entry, Edit)]) {
        self.rewritten += edits.len() as u64;
        self.progress.advance(edits.len() as u64);
    }
}
