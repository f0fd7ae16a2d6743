//! Whether all members hold the same data.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::time::Duration;

use etcd_client::{Client, GetOptions};
use futures_util::future::try_join_all;
use serde::Serialize;
use twox_hash::XxHash3_128;

use super::Observer;
use crate::cluster::roll::Observation;
use crate::error::{Error, Kind, Result};
use crate::text::number;
use crate::version::Feature;

const ATTEMPTS: u32 = 8;
const PAGE: i64 = 1_000;

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub revision: i64,
    pub agree: bool,
    /// HashKV of each voter: all of its history.
    pub hashes: Vec<Digest>,
    /// A digest of the live keys, of members for which HashKV does not exist or does not settle it.
    pub contents: Vec<Digest>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Digest {
    pub member: String,
    pub value: String,
}

impl Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let revision = number(self.revision);
        if self.agree {
            let what = if self.hashes.is_empty() { "keys" } else { "hashes" };
            return write!(f, "the members' {what} agree at revision {revision}");
        }
        let odd = if all_equal(&self.contents) { &self.hashes } else { &self.contents };
        let list: Vec<_> = odd.iter().map(|digest| format!("{} has {}", digest.member, digest.value)).collect();
        write!(f, "the members' data differs at revision {revision}: {}", list.join(", "))
    }
}

fn all_equal(digests: &[Digest]) -> bool {
    digests.windows(2).all(|pair| pair[0].value == pair[1].value)
}

/// Compares the members that answered, at one revision. Writes and compactions may go on meanwhile.
pub async fn compare(observer: &Observer, seen: &Observation) -> Result<Comparison> {
    let leader = seen.leader().ok_or_else(|| Error::failed("cannot compare the members' data without a leader"))?;
    let mut attempt = 1;
    loop {
        match compare_at(observer, seen, observer.revision(leader).await?).await {
            // A compaction can overtake the revision, and a learner can be short of it.
            Err(error) if attempt < ATTEMPTS && error.kind == Kind::Failed => attempt += 1,
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_millis(25) * attempt).await;
    }
}

async fn compare_at(observer: &Observer, seen: &Observation, revision: i64) -> Result<Comparison> {
    let digest = |member: usize, value| Digest { member: observer.addresses[member].name.clone(), value };
    let minors: BTreeSet<_> = seen.reports().map(|(_, report)| report.version.minor).collect();
    let (voters, learners): (Vec<_>, Vec<_>) =
        seen.reports().map(|(member, _)| member).partition(|member| !seen.members[*member].learner);

    let mut hashes = Vec::new();
    if minors.iter().all(|minor| minor.has(Feature::HashKvAndMoveLeader)) {
        let hash = async |&member: &usize| {
            observer.revision(member).await?;
            observer.ask(member, "hash", async |mut client| client.hash_kv(revision).await).await
        };
        match try_join_all(voters.iter().map(hash)).await {
            Ok(answers) if answers.windows(2).any(|pair| pair[0].compact_version() != pair[1].compact_version()) => {}
            Ok(answers) => hashes.extend(voters.iter().zip(answers).map(|(&m, a)| digest(m, a.hash().to_string()))),
            // Older releases refuse to hash at the compacted revision itself, which can still be read.
            Err(error) if error.message.contains("compacted") => {}
            Err(error) => return Err(error),
        }
    }
    // Releases differ in whether a tombstone at the compacted revision is hashed, so across them the keys decide.
    let is_mixed = seen.reports().map(|(_, report)| report.version).collect::<BTreeSet<_>>().len() > 1;
    if is_mixed && !all_equal(&hashes) {
        hashes.clear();
    }
    let witnesses = if hashes.is_empty() { voters.len() } else { usize::from(!learners.is_empty()) };
    let read = async |&member: &usize| {
        let value = observer.ask(member, "read the keys of", |client| content(client, revision)).await?;
        Ok::<_, Error>(digest(member, format!("{value:032x}")))
    };
    let contents = try_join_all(voters[..witnesses].iter().chain(&learners).map(read)).await?;
    Ok(Comparison { revision, agree: all_equal(&hashes) && all_equal(&contents), hashes, contents })
}

/// Serializable reads, so that each member answers from its own store.
async fn content(client: Client, revision: i64) -> Result<u128, etcd_client::Error> {
    let mut kv = crate::client::kv(&client);
    let (mut hasher, mut next) = (XxHash3_128::new(), vec![0]);
    loop {
        let options = GetOptions::new().with_from_key().with_revision(revision).with_limit(PAGE).with_serializable();
        let page = kv.get(next, Some(options)).await?;
        for row in page.kvs() {
            let lengths = [row.key().len() as i64, row.value().len() as i64];
            for field in
                lengths.into_iter().chain([row.create_revision(), row.mod_revision(), row.version(), row.lease()])
            {
                hasher.write(&field.to_le_bytes());
            }
            hasher.write(row.key());
            hasher.write(row.value());
        }
        match page.kvs().last() {
            Some(last) if page.more() => next = [last.key(), &[0]].concat(),
            _ => return Ok(hasher.finish_128()),
        }
    }
}
