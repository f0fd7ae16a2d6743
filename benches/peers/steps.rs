//! Site steps: offline beside the plain rewrite, and online beside one put for each key.

use std::path::Path;

use crate::data::{self, QUOTA, key, put_keys, value};
use crate::measure::{self, compare, medians, report, timed};
use crate::migration::migrate_copy;
use crate::support::fixture::fixtures_dir;
use crate::support::{Minor, Node, block_on, migrate};

const RENAME: &str = "plugin: rename-prefix, config: {from: /registry/, to: /moved/}";

fn rust_step(does: &str) -> String {
    format!("plugin: {:?}, config: {{prefix: /, does: {does}}}", fixtures_dir().join("plugins/unruly.wasm"))
}

fn steps_file(folder: &Path, step: &str) -> String {
    let path = folder.join("steps.yaml");
    std::fs::write(&path, format!("steps: [{{name: measured, {step}}}]")).unwrap();
    path.to_str().unwrap().into()
}

pub fn offline() {
    let (dir, folder) = (data::gigabyte(Minor(3, 2)), data::scratch());
    let with_step = |step: &str| migrate_copy(&dir, "3.7", &["--steps", &steps_file(folder.path(), step)]);
    compare(
        "3.2 to 3.7, 1 GB, no steps",
        &|| migrate_copy(&dir, "3.7", &[]),
        &[
            ("with a Rust step that sees every key and value", &|| with_step(&rust_step("look"))),
            ("with a Rust step that changes every value", &|| with_step(&rust_step("append"))),
            ("with rename-prefix on every key", &|| with_step(RENAME)),
        ],
    );
}

pub fn online() {
    const KEYS: usize = 10_000;
    let server = |size| {
        let folder = data::scratch();
        let etcd = Node::new(folder.path().join("data")).with(&[QUOTA]).start(Minor(3, 6));
        put_keys(&etcd, KEYS, size, 100);
        (etcd, folder)
    };
    for size in [2600, 200] {
        let key_by_key = |rename: bool| {
            let (etcd, _folder) = server(size);
            let pairs: Vec<_> = (0..KEYS).map(|n| (key(n), value(n, size))).collect();
            let write_each = async {
                let mut client = etcd.client().await;
                for (key, value) in pairs {
                    if rename {
                        client.put(key.replace("/registry/", "/moved/"), value, None).await.unwrap();
                        client.delete(key, None).await.unwrap();
                    } else {
                        client.put(key, value, None).await.unwrap();
                    }
                }
            };
            timed(|| block_on(write_each))
        };
        let apply = |step: &str| {
            let (etcd, folder) = server(size);
            let file = steps_file(folder.path(), step);
            measure::command(migrate().args(["steps", "apply", "--steps", &file, "--endpoints", &etcd.url()]))
        };
        let costs =
            medians(&[&|| apply(&rust_step("append")), &|| apply(RENAME), &|| key_by_key(false), &|| key_by_key(true)]);
        let peers = [("one put per key, no reads", costs[2]), ("a put and a delete per key, no reads", costs[3])];
        report(&format!("online, changing {KEYS} keys of {size} bytes"), costs[0], &peers[..1]);
        report(&format!("online, renaming {KEYS} keys of {size} bytes"), costs[1], &peers);
    }
}
