//! Writers and a watch that run through a roll, and the audit of what they saw.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etcd_client::{Client, GetOptions, WatchOptions};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::Connection;
use crate::cluster::live::{Address, Observer, compare};
use crate::cluster::roll::health;
use crate::error::{Error, Result};
use crate::text::{count, sample};

const WRITERS: usize = 3;
const WRITE_PAUSE: Duration = Duration::from_millis(40);
/// etcd drops a proposal during a change of leader without telling the client, so the first retry comes early.
const FIRST_ATTEMPT: Duration = Duration::from_millis(150);
const LONGEST_ATTEMPT: Duration = Duration::from_secs(3);
/// The watch moves on this often, resuming by revision, so that every member and version serves a part of it.
const WATCH_TURN: Duration = Duration::from_secs(1);

/// What the clients were told.
#[derive(Default)]
struct Record {
    /// The revision at which each key was acknowledged.
    acknowledged: HashMap<Vec<u8>, i64>,
    longest_stall: Duration,
    /// The revision before the first event, and of the last.
    watched: (i64, i64),
    events: HashSet<(Vec<u8>, i64)>,
    breaks: Vec<String>,
}

struct Shared {
    observer: Observer,
    prefix: String,
    record: Mutex<Record>,
    finishing: AtomicBool,
}

pub struct Load {
    shared: Arc<Shared>,
    writers: JoinSet<()>,
    _watcher: JoinSet<()>,
}

/// Each finding is a sentence, or the failure.
pub struct Audit {
    pub acknowledged: usize,
    /// From a write's first attempt to its acknowledgement.
    pub longest_stall: Duration,
    pub writes: Result<String>,
    pub watch: Result<String>,
    pub hashes: Result<String>,
}

fn value_of(key: &[u8]) -> Vec<u8> {
    format!("{:032x}", twox_hash::XxHash3_128::oneshot(key)).into_bytes()
}

impl Load {
    /// The endpoints must be those of all the members, each a voter.
    pub async fn start(connection: Connection) -> Result<Self> {
        let address = |url: &String| Address { name: url.clone(), endpoint: url.clone(), http_endpoint: None };
        let addresses = connection.endpoints.iter().map(address).collect();
        let observer = Observer::new(connection, addresses)?;
        let revision = observer.revision(0).await?;
        let record = Mutex::new(Record { watched: (revision, revision), ..Record::default() });
        let prefix = format!("/etcd-migrate/rehearsal/{revision}/");
        let shared = Arc::new(Shared { observer, prefix, record, finishing: AtomicBool::new(false) });
        let writers = (0..WRITERS).map(|writer| write(shared.clone(), writer)).collect();
        Ok(Self { writers, _watcher: JoinSet::from_iter([watch(shared.clone())]), shared })
    }

    /// Ends the writes, waits for the cluster to be healthy, and checks it against what the clients were told.
    pub async fn finish(mut self, patience: Duration) -> Audit {
        let shared = &self.shared;
        shared.finishing.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + patience;
        while let Ok(Some(_)) = tokio::time::timeout_at(deadline.into(), self.writers.join_next()).await {}
        let seen = loop {
            let seen = shared.observer.look().await.seen;
            let is_watched = {
                let record = shared.record.lock().unwrap();
                record.acknowledged.values().all(|revision| *revision <= record.watched.1)
            };
            if is_watched && health(&seen).is_none() || Instant::now() > deadline {
                break seen;
            }
            sleep(Duration::from_millis(100)).await;
        };
        let hashes = compare(&shared.observer, &seen).await;
        let hashes =
            hashes.and_then(|found| if found.agree { Ok(found.to_string()) } else { Err(Error::failed(found)) });
        let record = std::mem::take(&mut *shared.record.lock().unwrap());
        Audit {
            acknowledged: record.acknowledged.len(),
            longest_stall: record.longest_stall,
            writes: shared.check_writes(&record).await,
            watch: record.check_watch(),
            hashes,
        }
    }
}

async fn write(shared: Arc<Shared>, writer: usize) {
    let members = shared.observer.addresses.len();
    let mut member = writer % members;
    for sequence in 0u64.. {
        let key = format!("{}{writer}/{sequence}", shared.prefix).into_bytes();
        let (started, mut patience) = (Instant::now(), FIRST_ATTEMPT);
        let revision = loop {
            let (key, value) = (key.clone(), value_of(&key));
            let put = |mut client: Client| async move { client.put(key, value, None).await };
            match timeout(patience, shared.observer.ask(member, "write to", put)).await {
                Ok(Ok(done)) => break done.header().map_or(0, |header| header.revision()),
                Ok(Err(_)) => sleep(Duration::from_millis(5).max(started.elapsed() / 20).min(FIRST_ATTEMPT)).await,
                Err(_) => patience = LONGEST_ATTEMPT.min(patience * 3 / 2),
            }
            member = (member + 1) % members;
            shared.note_stall(started);
        };
        shared.note_stall(started);
        shared.record.lock().unwrap().acknowledged.insert(key, revision);
        if shared.finishing.load(Ordering::Relaxed) {
            return;
        }
        sleep(WRITE_PAUSE).await;
    }
}

/// Watches every key, so that the revisions must be consecutive.
async fn watch(shared: Arc<Shared>) {
    for member in (0..shared.observer.addresses.len()).cycle() {
        let next = shared.record.lock().unwrap().watched.1 + 1;
        let record = &shared.record;
        let follow = |mut client: Client| async move {
            let options = WatchOptions::new().with_all_keys().with_start_revision(next);
            let mut stream =
                client.watch_client().max_decoding_message_size(usize::MAX).watch("", Some(options)).await?;
            while let Some(answer) = stream.message().await?.filter(|answer| !answer.canceled()) {
                let rows = answer.events().iter().filter_map(|event| event.kv());
                record.lock().unwrap().note_events(rows.map(|row| (row.key(), row.mod_revision())));
            }
            client.status().await
        };
        if timeout(WATCH_TURN, shared.observer.ask(member, "watch", follow)).await.is_ok() {
            sleep(WRITE_PAUSE).await;
        }
    }
}

impl Shared {
    fn note_stall(&self, started: Instant) {
        let mut record = self.record.lock().unwrap();
        record.longest_stall = record.longest_stall.max(started.elapsed());
    }

    async fn check_writes(&self, record: &Record) -> Result<String> {
        for (member, address) in self.observer.addresses.iter().enumerate() {
            let read = async |client: Client| {
                crate::client::kv(&client).get(self.prefix.as_str(), Some(GetOptions::new().with_prefix())).await
            };
            let found = self.observer.ask(member, "read back from", read).await?;
            let rows = found.kvs().iter().map(|row| (row.key(), row.value(), row.mod_revision()));
            record.check_held(rows).map_err(|error| error.within(&address.endpoint))?;
        }
        Ok(format!("every member holds all {}", count(record.acknowledged.len(), "acknowledged write")))
    }
}

impl Record {
    /// One answer of the watch. A revision's events never span two.
    fn note_events<'a>(&mut self, events: impl Iterator<Item = (&'a [u8], i64)>) {
        for (position, (key, revision)) in events.enumerate() {
            let last = self.watched.1;
            if revision != last + 1 && (revision != last || position == 0) {
                self.breaks.push(format!("revision {revision} followed {last}"));
            }
            self.watched.1 = revision;
            self.events.insert((key.to_owned(), revision));
        }
    }

    /// A retried write may land twice, so a later revision is fine.
    fn check_held<'a>(&self, rows: impl Iterator<Item = (&'a [u8], &'a [u8], i64)>) -> Result<()> {
        let is_intact = |&(key, value, revision): &(&[u8], &[u8], i64)| {
            self.acknowledged.get(key).is_some_and(|promised| revision >= *promised) && value == value_of(key)
        };
        match self.acknowledged.len() - rows.filter(is_intact).count() {
            0 if self.acknowledged.is_empty() => Err(Error::failed("no write was acknowledged")),
            0 => Ok(()),
            lost => Err(Error::failed(format!("{} lost or altered", count(lost, "acknowledged write")))),
        }
    }

    fn check_watch(&self) -> Result<String> {
        let missed =
            self.acknowledged.iter().filter(|(key, revision)| !self.events.contains(&((*key).clone(), **revision)));
        match missed.count() {
            _ if !self.breaks.is_empty() => Err(Error::failed(format!("the stream broke: {}", sample(&self.breaks)))),
            0 => Ok(format!("{} arrived in order, each once", count(self.watched.1 - self.watched.0, "revision"))),
            missed => Err(Error::failed(format!("the watch missed {}", count(missed, "acknowledged write")))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record() -> Record {
        Record { acknowledged: [(b"a".into(), 2), (b"b".into(), 3)].into(), watched: (1, 1), ..Record::default() }
    }

    #[test]
    fn a_lost_altered_or_older_write_fails_the_audit() {
        let (a, b) = (value_of(b"a"), value_of(b"b"));
        let check = |rows: &[(&[u8], &[u8], i64)]| record().check_held(rows.iter().copied()).is_ok();
        assert!(check(&[(b"a", &a, 2), (b"b", &b, 4)]));
        assert!(!check(&[(b"a", &a, 2)]));
        assert!(!check(&[(b"a", &a, 2), (b"b", &a, 3)]));
        assert!(!check(&[(b"a", &a, 2), (b"b", &b, 2)]));
    }

    #[test]
    fn a_gap_a_repeat_or_a_missing_event_fails_the_audit() {
        let check = |answers: &[&[(&[u8], i64)]]| {
            let mut record = record();
            answers.iter().for_each(|answer| record.note_events(answer.iter().copied()));
            record.check_watch().is_ok()
        };
        assert!(check(&[&[(b"a", 2), (b"x", 2)], &[(b"b", 3)]]));
        assert!(!check(&[&[(b"a", 2), (b"b", 3)], &[(b"x", 5)]]));
        assert!(!check(&[&[(b"a", 2)], &[(b"a", 2), (b"b", 3)]]));
        assert!(!check(&[&[(b"a", 2), (b"x", 3)]]));
    }
}
