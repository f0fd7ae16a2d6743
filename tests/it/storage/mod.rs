//! Tests of the storage tool and of configuration translation.

mod compact;
mod config;
mod get;
mod kubernetes;
mod reports;
mod snapshot;

use std::path::Path;

use etcd_client::{GetOptions, PutOptions};

use crate::support::{Etcd, Run, block_on, migrate, run};

/// Runs `migrate`, with each `{}` in `line` standing for the next of `paths`.
#[track_caller]
fn tool(line: &str, paths: &[&Path]) -> Run {
    let mut paths = paths.iter();
    run(migrate().args(line.split(' ').map(|word| if word == "{}" { paths.next().unwrap() } else { Path::new(word) })))
}

/// Gives a new server rewritten, deleted and leased keys, and a compaction at revision 6.
fn fill(etcd: &Etcd) {
    block_on(async {
        let mut client = etcd.client().await;
        let lease = client.lease_grant(100_000, None).await.unwrap().id();
        for n in 0..12 {
            client.put(format!("/app/{}", n % 4), format!("value {n}"), None).await.unwrap();
        }
        client.put("/once", "written", None).await.unwrap();
        client.put("/leased", "x", Some(PutOptions::new().with_lease(lease))).await.unwrap();
        client.delete("/app/3", None).await.unwrap();
        client.compact(6, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    });
}

/// A key, its value, its two revisions and its lease.
type Served = (Vec<u8>, Vec<u8>, i64, i64, i64);

/// The server's revision and all its keys.
fn served(etcd: &Etcd) -> (i64, Vec<Served>) {
    block_on(async {
        let mut kv = etcd_migrate::client::kv(&etcd.client().await);
        let all = kv.get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
        let fields = |kv: &etcd_client::KeyValue| {
            (kv.key().into(), kv.value().into(), kv.create_revision(), kv.mod_revision(), kv.lease())
        };
        (all.header().unwrap().revision(), all.kvs().iter().map(fields).collect())
    })
}

fn served_hash(etcd: &Etcd, revision: i64) -> u32 {
    block_on(async { etcd.client().await.hash_kv(revision).await.unwrap().hash() })
}
