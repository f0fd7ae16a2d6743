//! From an empty folder to a loaded plugin.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::*;
use crate::support::{Fixture, tree};

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn build_plugins() -> Command {
    Command::new(checkout().join("scripts/build-plugins"))
}

fn plugin(words: &[&str]) -> Command {
    let mut command = migrate();
    command.arg("plugin").args(words);
    command
}

#[test]
fn a_new_project_builds_as_generated_and_passes_its_test_on_real_data() {
    let (outside, data) = (tempfile::tempdir().unwrap(), Fixture::new("k8s-1.34-etcd-3.5"));
    let project = outside.path().join("my-step");
    run(plugin(&["new"]).arg(&project)).ok();
    run(plugin(&["new"]).arg(&project)).exits(3).says("is not empty");
    // Shares the macros that scripts/build-plugins has compiled, which are most of a clean build.
    let shared = checkout().join("plugins/target");
    std::fs::create_dir_all(&shared).unwrap();
    std::os::unix::fs::symlink(shared, project.join("target")).unwrap();
    let built = run(build_plugins().args(["--run", "cargo", "build", "--release"]).current_dir(&project)).ok();
    assert!(!built.stderr.contains("warning"), "{}", built.stderr);

    let wasm = "target/wasm32-unknown-unknown/release/my_step.wasm";
    run(plugin(&["inspect", wasm]).current_dir(&project)).ok().says("my-step 0.1.0");
    let before = tree(&data.path);
    let mut test = plugin(&["test", "--steps", "steps.yaml", "-o", "json", "--data-dir"]);
    let trial = run(test.arg(&data.path).current_dir(&project)).ok().json();
    assert!(trial["steps"][0]["up"]["changed"]["count"].as_u64().unwrap() > 0);
    assert_eq!(trial["steps"][0]["unrestored"]["count"], 0);
    assert_eq!(tree(&data.path), before);
}

#[test]
fn a_plugin_written_in_c_runs_up_and_down() {
    let site = Site::holding(&[("/flags/a", "on"), ("/flags/b", "off"), ("/other", "on")]);
    run(build_plugins().arg("--c-example").arg(site.folder.path().join("flags.wasm"))).ok();
    site.steps(&["{name: flags, plugin: flags.wasm}"]).offline(&["apply"]).ok().says("(flags 1.0.0)");
    let etcd = site.node.start(V3_5);
    assert_eq!(values(&etcd), map(&[("/flags/a", "true"), ("/flags/b", "false"), ("/other", "on")]));
    put_all(&etcd, [("/flags/c", "maybe")]);
    site.online(&["revert"]).exits(3).says("vetoed: a flag has an unknown value");
    put_all(&etcd, [("/flags/c", "true")]);
    site.online(&["revert"]).ok();
    assert_eq!(values(&etcd), map(&[("/flags/a", "on"), ("/flags/b", "off"), ("/flags/c", "on"), ("/other", "on")]));
}

#[test]
fn plugin_test_finds_a_down_that_does_not_undo_up() {
    let site = Site::holding(&[("/app/a", "1"), ("/app/b+", "2")]);
    let before = tree(site.dir());
    let test =
        |name: &str, config: &str| run(plugin(&["test", name, "--config", config, "--data-dir"]).arg(site.dir()));
    let test_unruly = |does| test(unruly_wasm().to_str().unwrap(), &format!("{{prefix: /app/, does: {does}}}"));
    test_unruly("append").ok().says("down undoes up");
    test_unruly("append-for-good").exits(1).says("down does not restore 2 keys: /app/a, /app/b+");
    test_unruly("copy").exits(1).says("down does not restore 1 key: /app/b+");
    test("drop-prefix", r#"{"prefix": "/app/"}"#).ok().says("irreversible");
    test("drop-prefix", "prefix: /").exits(2).says("would delete every key");
    assert_eq!(tree(site.dir()), before);
}

#[test]
fn inspect_shows_what_a_plugin_may_touch() {
    let found =
        run(&mut plugin(&["inspect", "rename-prefix", "--config", "{from: /a/, to: /b/}", "-o", "json"])).ok().json();
    assert_eq!((&found["name"], &found["world"]), (&"rename-prefix".into(), &"step".into()));
    assert_eq!(found["up"]["reads"], serde_json::json!(["/a/"]));
    assert_eq!(found["down"]["reads"], serde_json::json!(["/b/"]));
    assert_eq!(found["down"]["writes"], serde_json::json!(["/a/", "/b/"]));
    let wasm = checkout().join("src/plugin/bundled/rename-prefix.wasm");
    run(Command::new("sha256sum").arg(wasm)).says(found["sha256"].as_str().unwrap());
    run(&mut plugin(&["inspect", "rename-prefix"])).ok().says("missing field `from`");
}

#[test]
fn compiled_code_is_reused_only_if_it_is_whole_and_no_one_else_could_have_written_it() {
    let cache = tempfile::tempdir().unwrap();
    let compiles = || {
        let said = run(plugin(&["inspect", "drop-prefix", "--verbose"]).env("XDG_CACHE_HOME", cache.path())).ok();
        said.says("drop-prefix 1.0.0").stderr.contains("compiling a plugin")
    };
    let chmod = |path: &Path, mode| std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    assert_eq!([compiles(), compiles()], [true, false]);
    let folder = cache.path().join("etcd-migrate/compiled");
    let entry = folder.read_dir().unwrap().next().unwrap().unwrap().path();
    assert_eq!([&folder, &entry].map(|path| path.metadata().unwrap().mode() & 0o777), [0o700, 0o600]);

    chmod(&entry, 0o620);
    assert_eq!([compiles(), compiles()], [true, false]);
    let mut bytes = std::fs::read(&entry).unwrap();
    bytes[5000] ^= 1;
    std::fs::write(&entry, bytes).unwrap();
    assert_eq!([compiles(), compiles()], [true, false]);
    chmod(&folder, 0o777);
    assert!(compiles());
}
