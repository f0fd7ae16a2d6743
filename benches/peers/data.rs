//! Benchmark data, written by real servers and kept under `$BENCH_DIR` (default `target/tmp`) for the next run.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use etcd_client::{Client, Txn, TxnOp};
use futures_util::{StreamExt, stream};

use crate::support::{Etcd, Minor, Node, block_on, run};

pub const QUOTA: &str = "--quota-backend-bytes=17179869184";

fn home() -> PathBuf {
    let home =
        std::env::var_os("BENCH_DIR").map_or(Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench"), PathBuf::from);
    std::fs::create_dir_all(&home).unwrap();
    home
}

/// An empty directory on the same disk as the data.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(home()).unwrap()
}

/// A copy of a data directory that is on disk and in the page cache, at `path()`.
pub fn copy_of(dir: &Path) -> tempfile::TempDir {
    let copy = scratch();
    run(Command::new("cp").args(["-a", "--reflink=never"]).arg(dir.join(".")).arg(copy.path())).ok();
    run(&mut Command::new("sync")).ok();
    copy
}

pub fn db(dir: &Path) -> PathBuf {
    dir.join("member/snap/db")
}

/// The directory that `fill` makes a real etcd write.
pub fn written_by(minor: Minor, name: &str, flags: &[&str], fill: impl FnOnce(&Etcd)) -> PathBuf {
    let dir = home().join(format!("{name}-{minor}"));
    if !dir.exists() {
        eprintln!("etcd {minor} is writing the data set {name}");
        let scratch = scratch();
        let node = Node::new(scratch.path().join("data")).with(&[QUOTA]).with(flags);
        let etcd = node.start(minor);
        etcd.wait_for_own_version();
        fill(&etcd);
        etcd.stop();
        std::fs::rename(&node.data_dir, &dir).unwrap();
    }
    dir
}

pub fn key(n: usize) -> String {
    format!("/registry/{}/namespace-{}/object-{n:08}", ["pods", "secrets", "configmaps"][n % 3], n % 200)
}

/// Text of about this size that does not compress to nothing, with the quotes of JSON.
pub fn value(n: usize, size: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(n as u64);
    let size = size * 9 / 10 + rng.usize(..=size / 5);
    let mut value = String::from("{");
    while value.len() < size {
        value += &format!("\"field{:x}\":\"{:016x}\",", rng.u16(..), rng.u64(..));
    }
    value[..size].to_owned()
}

/// Makes `count` requests, 64 at a time.
pub fn concurrently<F: Future<Output = ()>>(etcd: &Etcd, count: usize, request: impl Fn(Client, usize) -> F) {
    block_on(async {
        let client = etcd.client().await;
        stream::iter(0..count).for_each_concurrent(64, |n| request(client.clone(), n)).await;
    });
}

/// Puts `keys` keys, `per_txn` to a transaction.
pub fn put_keys(etcd: &Etcd, keys: usize, size: usize, per_txn: usize) {
    concurrently(etcd, keys / per_txn, |mut client, n| async move {
        let puts: Vec<_> = (n * per_txn..(n + 1) * per_txn).map(|n| TxnOp::put(key(n), value(n, size), None)).collect();
        client.txn(Txn::new().and_then(puts)).await.unwrap();
    });
}

/// 250,000 keys of about 2.6 kB, one put each: a 1 GB db.
pub fn gigabyte(minor: Minor) -> PathBuf {
    written_by(minor, "1gb", &[], |etcd| {
        concurrently(etcd, 250_000, |mut client, n| async move {
            drop(client.put(key(n), value(n, 2600), None).await.unwrap())
        });
    })
}

/// v2 keys, with a raft snapshot just after the last. `keys` is a multiple of 50.
pub fn v2_keys(name: &str, keys: usize, size: usize) -> PathBuf {
    written_by(Minor(3, 4), name, &[&format!("--snapshot-count={keys}")], |etcd| {
        std::thread::scope(|scope| {
            for first in 0..50 {
                let port = etcd.node.client_port;
                scope.spawn(move || {
                    let mut connection = BufReader::new(std::net::TcpStream::connect(("127.0.0.1", port)).unwrap());
                    (first..keys).step_by(50).for_each(|n| put_v2(&mut connection, &key(n), &value(n, size)));
                });
            }
        });
    })
}

fn put_v2(connection: &mut BufReader<std::net::TcpStream>, key: &str, value: &str) {
    let head = "Host: localhost\r\nContent-Type: application/x-www-form-urlencoded";
    let length = "value=".len() + value.len();
    let request = format!("PUT /v2/keys{key} HTTP/1.1\r\n{head}\r\nContent-Length: {length}\r\n\r\nvalue={value}");
    connection.get_mut().write_all(request.as_bytes()).unwrap();
    let head: Vec<_> = connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains(" 201 "), "{head:?}");
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
    connection.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
}
