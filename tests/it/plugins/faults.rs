//! A bad plugin is named, and costs nothing.

use super::*;
use crate::support::tree;

/// Runs `step` after one that works, on the way to another version.
#[track_caller]
fn fails(site: &Site, step: &str, code: i32, says: &str) {
    let name = step.split_once("name: ").unwrap().1.split_once(',').unwrap().0;
    let before = tree(site.dir());
    site.steps(&["{name: first, plugin: drop-prefix, config: {prefix: /dead/}}", step]);
    site.migrate_to(V3_6).exits(code).says(&format!("step {name}: ")).says(says);
    assert_eq!(tree(site.dir()), before, "{name} changed the directory");
}

fn site() -> Site {
    Site::holding(&[("/app/a", "1"), ("/app/b", "2"), ("/dead/x", "3"), ("/new/a", "4")])
}

#[test]
fn a_plugin_that_breaks_its_bounds_is_named_and_the_directory_is_untouched() {
    let site = site();
    fails(&site, &unruly("trap"), 1, "trapped: it panicked");
    fails(&site, &unruly("recurse"), 1, "trapped: call stack exhausted");
    fails(&site, &with(&unruly("loop"), "timeout: 1s"), 1, "time limit of 1s");
    fails(&site, &unruly("hog"), 1, "more than its 256.0 MiB of memory");
    fails(&site, &unruly("flood"), 1, "more than its limit of 32.0 MiB");
    fails(&site, &unruly("bloat"), 1, "more than etcd's limit");
}

#[test]
fn a_forbidden_change_is_named_and_the_directory_is_untouched() {
    let site = site();
    fails(&site, &unruly("trespass"), 1, "undeclared write to /elsewhere");
    fails(&site, &unruly("forge-history").replace("/app/", "''"), 1, "undeclared write to /etcd-migrate/steps/forged");
    fails(&site, &unruly("collide"), 1, "two keys to one: /app/a and /app/b to /app/one");
    fails(&site, &RENAME.replace("}}", ", merge: true}}"), 3, "/app/a to /new/a, which already exists");
}

#[test]
fn a_veto_gives_its_reason_and_the_directory_is_untouched() {
    let site = site();
    fails(&site, &unruly("veto"), 3, "vetoed: /app/a is still there");
    fails(&site, &unruly("veto").replace("/app/", "/dead/"), 3, "vetoed: there are no keys");
    fails(&site, RENAME, 3, "/new/a is already under /new/");
}

#[test]
fn a_wrong_file_is_named_and_the_directory_is_untouched() {
    let site = site();
    let good = std::fs::read(unruly_wasm()).unwrap();
    let patched = |old: &str, new: &str| {
        let mut bytes = good.clone();
        memchr::memmem::find_iter(&good, old).for_each(|at| bytes[at..][..new.len()].copy_from_slice(new.as_bytes()));
        bytes
    };
    for (content, says) in [
        (patched("migration@1.0.0", "migration@2.0.0"), "built for version 2.0.0 of the WIT package"),
        (patched("migration@1.0.0", "migration@1.1.0"), "built for version 1.1.0 of the WIT package"),
        (patched("plugin/migration", "plugin/different"), "does not export etcd-migrate:plugin/migration"),
        (good[..good.len() / 2].into(), "not a valid WebAssembly component"),
        (b"\0asm\x01\0\0\0".into(), "a core module, not a component"),
        (b"#!/bin/sh\n".into(), "not a WebAssembly component"),
        (Vec::new(), "not a WebAssembly component"),
        // A component whose only content is the import of an empty instance.
        (b"\0asm\x0d\0\x01\0\x07\x03\x01\x42\0\x0a\x10\x01\0\x0bwasi:io/all\x05\0".into(), "it imports wasi:io/all"),
    ] {
        site.write("odd.wasm", content);
        fails(&site, "{name: odd, plugin: odd.wasm}", 2, says);
    }
    fails(&site, &with(&unruly("look"), &format!("sha256: {}", "0".repeat(64))), 3, "does not match its sha256 pin");
    let pin = hex::encode_upper(ring::digest::digest(&ring::digest::SHA256, &good));
    site.steps(&[&with(&unruly("look"), &format!("sha256: {pin}"))]).offline(&["apply"]).ok();
}
