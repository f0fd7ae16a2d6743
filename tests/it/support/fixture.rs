//! Directories written by real servers; `tests/fixtures/*/README.md` describes them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::etcd::Node;

pub fn fixtures_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// A fresh copy of a fixture, deleted when dropped.
pub struct Fixture {
    pub root: tempfile::TempDir,
    /// The data directory; of a cluster, the first member's; of a snapshot fixture, the file.
    pub path: PathBuf,
    pub expected: serde_json::Value,
}

impl Fixture {
    pub fn new(name: &str) -> Self {
        let folder = fixtures_dir().join(if name.starts_with("k8s") { "kubernetes" } else { "etcd" });
        let root = tempfile::tempdir().unwrap();
        unpack(&folder.join(format!("{name}.tar.zst")), root.path());
        let expected: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.join(format!("{name}.expected.json"))).unwrap()).unwrap();
        let inside = expected["dirs"][0]["data_dir"].as_str().or(expected["snapshot_file"].as_str()).unwrap_or(name);
        Self { path: root.path().join(inside), root, expected }
    }

    /// The data directory of each member.
    pub fn dirs(&self) -> Vec<PathBuf> {
        let dirs = self.expected["dirs"].as_array().unwrap();
        dirs.iter().map(|dir| self.root.path().join(dir["data_dir"].as_str().unwrap())).collect()
    }

    /// The members of a cluster, on the peer ports that its data names. Those are the caller's while it holds the guard.
    pub fn nodes(&self) -> (MutexGuard<'static, ()>, Vec<Node>) {
        static PORTS: Mutex<()> = Mutex::new(());
        let node = |(n, dir): (usize, PathBuf)| {
            let name = format!("m{}", n + 1);
            let listed = self.expected["members"].as_array().unwrap().iter().find(|member| member["name"] == name);
            let url = listed.unwrap()["peer_urls"][0].as_str().unwrap();
            let node = Node { name, peer_port: url.rsplit(':').next().unwrap().parse().unwrap(), ..Node::new(dir) };
            Node { initial_cluster: Some(node.cluster_entry()), ..node }
        };
        (PORTS.lock().unwrap_or_else(PoisonError::into_inner), self.dirs().into_iter().enumerate().map(node).collect())
    }
}

/// Leaves holes for runs of zeros, which are nearly all of a fixture's 80 MB.
fn unpack(archive: &Path, into: &Path) {
    static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
    let mut archive = tar::Archive::new(zstd::Decoder::new(File::open(archive).unwrap()).unwrap());
    for entry in archive.entries().unwrap() {
        let mut entry = entry.unwrap();
        if entry.header().entry_type().is_dir() {
            entry.unpack_in(into).unwrap();
            continue;
        }
        let path = into.join(entry.path().unwrap());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = File::create(&path).unwrap();
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(entry.header().mode().unwrap())).unwrap();
        let size = entry.size();
        file.set_len(size).unwrap();
        let mut buffer = vec![0; ZEROS.len()];
        for offset in (0..size).step_by(ZEROS.len()) {
            let block = &mut buffer[..ZEROS.len().min((size - offset) as usize)];
            entry.read_exact(block).unwrap();
            if *block != ZEROS[..block.len()] {
                file.write_all_at(block, offset).unwrap();
            }
        }
    }
}

/// Every path under `dir` with its mode and a checksum of its content, to show that not a byte changed.
pub fn tree(dir: &Path) -> BTreeMap<PathBuf, (u32, u32)> {
    let mut found = BTreeMap::new();
    let mut pending = vec![dir.to_owned()];
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let metadata = path.metadata().unwrap();
            let checksum = if metadata.is_dir() {
                pending.push(path.clone());
                0
            } else {
                crc32c::crc32c(&std::fs::read(&path).unwrap())
            };
            found.insert(path.strip_prefix(dir).unwrap().to_owned(), (metadata.mode(), checksum));
        }
    }
    found
}
