//! Site steps: offline beside the plain rewrite, and online beside one put for each key.

use std::path::Path;

use crate::data::{self, QUOTA, copy_of, key, put_keys, value};
use crate::measure::{self, median, report, timed};
use crate::migration::migrate_in_place;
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
    let upgrade = |flags: &[&str]| median(|| migrate_in_place(copy_of(&dir).path(), "3.7", flags));
    let plain = upgrade(&[]);
    let with_step = |step: &str| upgrade(&["--steps", &steps_file(folder.path(), step)]);
    let steps = [
        ("with a Rust step that sees every key and value", with_step(&rust_step("look"))),
        ("with a Rust step that changes every value", with_step(&rust_step("append"))),
        ("with rename-prefix on every key", with_step(RENAME)),
    ];
    report("3.2 to 3.7, 1 GB, no steps", plain, &steps);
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
        let puts = median(|| {
            let (etcd, _folder) = server(size);
            let pairs: Vec<_> = (0..KEYS).map(|n| (key(n), value(n, size))).collect();
            let put_each = async {
                let mut client = etcd.client().await;
                for (key, value) in pairs {
                    client.put(key, value, None).await.unwrap();
                }
            };
            timed(|| block_on(put_each))
        });
        for (what, step) in [("changing", rust_step("append")), ("renaming", RENAME.into())] {
            let ours = median(|| {
                let (etcd, folder) = server(size);
                let file = steps_file(folder.path(), &step);
                measure::command(migrate().args(["steps", "apply", "--steps", &file, "--endpoints", &etcd.url()]))
            });
            report(
                &format!("online, {what} {KEYS} keys of {size} bytes"),
                ours,
                &[("one put per key, no reads", puts)],
            );
        }
    }
}
