//! `migrate get` and the hash, against what real servers answered.

use std::io::Read;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_migrate::tool::Source;
use etcd_migrate::tool::get::{Query, Versions, get_in_pages_of};
use serde_json::{Value, json};

use super::{fill, served_hash, tool};
use crate::support::fixture::fixtures_dir;
use crate::support::{Fixture, Minor, Node, block_on, migrate, tree};

fn bytes(record: &Value, field: &str) -> Vec<u8> {
    let text = record[field].as_str().map(Vec::from);
    text.unwrap_or_else(|| BASE64_STANDARD.decode(record[format!("{field}_base64")].as_str().unwrap()).unwrap())
}

fn lease(record: &Value) -> i64 {
    record["lease"].as_str().map_or(0, |lease| u64::from_str_radix(lease, 16).unwrap() as i64)
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

#[track_caller]
fn assert_value(record: &Value, expected: &Value) {
    match expected["value"].as_str() {
        Some(value) => assert_eq!(BASE64_STANDARD.encode(bytes(record, "value")), value),
        None => assert_eq!(sha256(&bytes(record, "value")), expected["value_sha256"]),
    }
}

fn check_v3(fixture: &Fixture, expected: &Value, list: impl Fn(&str) -> Vec<Value>) {
    let (records, kvs) = (list("--storage etcd3"), expected["kvs"].as_array().unwrap());
    assert_eq!(records.len(), kvs.len());
    for (record, kv) in records.iter().zip(kvs) {
        assert_eq!(BASE64_STANDARD.encode(bytes(record, "key")), kv["key"]);
        assert_value(record, kv);
        assert!(["create_revision", "mod_revision", "version"].iter().all(|field| record[field] == kv[field]));
        assert_eq!(lease(record).to_string(), kv["lease"]);
    }
    for past in expected["past"].as_array().unwrap() {
        let line = |r: &Value| {
            let (key, value) = (hex::encode(bytes(r, "key")), hex::encode(bytes(r, "value")));
            format!("{key} {value} {} {} {} {}\n", r["create_revision"], r["mod_revision"], r["version"], lease(r))
        };
        let lines: String = list(&format!("--storage etcd3 --rev {}", past["revision"])).iter().map(line).collect();
        assert_eq!(sha256(lines.as_bytes()), past["sha256"]);
    }
    let report = tool("inspect {} --whole-log -o json", &[&fixture.path]).ok().json();
    assert_eq!((&report["v3"]["revision"], &report["v3"]["keys"]), (&expected["revision"], &json!(kvs.len())));
    assert!(expected["hashkv"].is_null() || report["v3"]["hash"] == expected["hashkv"]["hash"]);
    assert_eq!(report["members"].as_array().unwrap().len(), fixture.expected["members"].as_array().unwrap().len());
}

fn check_v2(expected: &Value, records: &[Value]) {
    let mut nodes: Vec<_> = expected["nodes"].as_array().unwrap().iter().collect();
    nodes.sort_by_key(|node| node["key"].as_str());
    assert_eq!(records.len(), nodes.len());
    for (record, node) in records.iter().zip(nodes) {
        let ours = [&record["key"], &record["create_revision"], &record["mod_revision"]];
        assert_eq!(ours, [&node["key"], &node["created_index"], &node["modified_index"]]);
        let time = |time: &Value| time.as_str().map(|time| time.parse::<jiff::Timestamp>().unwrap());
        assert_eq!(time(&record["expires"]), time(&node["expiration"]));
        if node["dir"] == true { assert_eq!(record["directory"], true) } else { assert_value(record, node) }
    }
}

#[test]
fn keys_history_and_hash_equal_the_servers_answer_on_every_fixture() {
    let files = fixtures_dir().join("etcd").read_dir().unwrap().map(|file| file.unwrap().file_name());
    let names: Vec<_> = files.filter_map(|file| Some(file.to_str()?.strip_suffix(".tar.zst")?.to_owned())).collect();
    assert!(names.len() >= 21);
    for name in names {
        println!("{name}");
        let fixture = Fixture::new(&name);
        let list = |flags: &str| {
            let line = format!("get {{}} --prefix --no-decode --whole-log -o json {flags}");
            tool(&line, &[&fixture.path]).ok().json().as_array().unwrap().clone()
        };
        if let v3 @ Value::Object(_) = &fixture.expected["v3"] {
            check_v3(&fixture, v3, list);
        }
        if let v2 @ Value::Object(_) = &fixture.expected["v2"] {
            check_v2(v2, &list("--storage etcd2"));
        }
    }
}

#[test]
fn reading_changes_nothing_and_says_when_the_log_goes_further() {
    let fixture = Fixture::new("v3.4-cluster-kill9");
    let before = tree(&fixture.path);
    tool("get {} /acknowledged-last", &[&fixture.path]).exits(1).says("--whole-log");
    for line in ["get {} /acknowledged-last --whole-log", "inspect {}", "inspect {} --wal", "analyze {}", "diff {} {}"]
    {
        tool(line, &[&fixture.path, &fixture.path]).ok();
    }
    assert_eq!(tree(&fixture.path), before);
}

#[test]
fn small_pages_give_the_same_entries_as_one_page() {
    let fixture = Fixture::new("v3.5-snapshot");
    let source = Source { path: fixture.path.clone(), ..Source::default() };
    for versions in [Versions::Current, Versions::All, Versions::Deleted] {
        let read = |page_bytes| {
            let (mut all, mut pages) = (Vec::new(), 0);
            get_in_pages_of(page_bytes, &source, &Query { prefix: true, versions, ..Query::default() }, |page| {
                all.extend(
                    page.into_iter().map(|entry| (entry.key, entry.value, entry.mod_revision, entry.deleted_at)),
                );
                pages += 1;
                Ok(())
            })
            .unwrap();
            (all, pages)
        };
        let ((whole, _), (paged, pages)) = (read(usize::MAX), read(3000));
        assert!(whole == paged && !whole.is_empty() && pages > 5, "{versions:?}");
    }
}

#[test]
fn a_running_member_gives_its_history_deleted_keys_and_hash() {
    let dir = tempfile::tempdir().unwrap();
    let (data, etcd) = (dir.path(), Node::new(dir.path()).start(Minor::NEWEST));
    fill(&etcd);
    let text = |line: &str| tool(line, &[data]).ok().stdout;
    assert_eq!(text("get {} /app/ --prefix --keys-only"), "/app/0\n/app/1\n/app/2\n");
    assert_eq!(text("get {} /app/0 --rev 7 --raw"), "value 4");
    assert_eq!(text("get {} --prefix --deleted"), "/app/3 (deleted at revision 16)\nvalue 11\n");
    let history = "/app/3 (revision 5)\nvalue 3\n/app/3 (revision 9)\nvalue 7\n/app/3 (revision 13)\nvalue 11\n";
    assert_eq!(text("get {} /app/3 --history"), format!("{history}/app/3 (deleted at revision 16)\n"));
    tool("get {} /app/3", &[data]).exits(1).says("--deleted");
    tool("get {} /app/0 --rev 5", &[data]).exits(3).says("revisions 6 to 16");
    tool("get {} /app/0 --rev 17", &[data]).exits(3).says("future");
    assert_eq!(tool("get {} /none --prefix -o json", &[data]).ok().json()["items"], json!([]));

    let check_hash = |revision| {
        let report = tool(&format!("inspect {{}} --rev {revision} -o json"), &[data]).ok().json();
        assert_eq!(report["v3"]["hash"], served_hash(&etcd, revision), "at {revision}");
    };
    [0, 7, 12, 15].into_iter().for_each(check_hash);
    // A deletion at the compact revision stays in the db and out of the hash.
    etcd.etcdctl(&["compact", "--physical", "16"]).ok();
    check_hash(0);
}

#[test]
fn control_characters_reach_the_output_only_escaped_and_survive_in_json_and_yaml() {
    let dir = tempfile::tempdir().unwrap();
    let etcd = Node::new(dir.path()).start(Minor::NEWEST);
    let nasty = "a\x1b[2J\r\u{9b}\u{7f}\u{202e}\u{2028}b";
    let object = json!({"apiVersion": "v1", "kind": "X", "metadata": {"name": "yes"}, "text": nasty});
    block_on(async {
        let mut client = etcd.client().await;
        client.put(format!("/{nasty}/key"), nasty, None).await.unwrap();
        client.put(format!("/{nasty}/object"), object.to_string(), None).await.unwrap();
        client.put("/~long", vec![b'x'; 1 << 20], None).await.unwrap();
    });
    let listing = |flags: &str| tool(&format!("get {{}} /a --prefix {flags}"), &[dir.path()]).ok().stdout;
    let reports = ["analyze {}", "inspect {} --wal --show-values"].map(|line| tool(line, &[dir.path()]).ok().stdout);
    for text in ["-o text", "-o json", "-o yaml", "--history"].map(listing).iter().chain(&reports) {
        assert!(!text.contains(['\x1b', '\r', '\u{9b}', '\u{7f}', '\u{202e}']), "{text:?}");
    }
    let from_json: Value = serde_json::from_str(&listing("-o json")).unwrap();
    assert_eq!([&from_json["items"][0]["value"], &from_json["items"][1]["text"]], [nasty; 2]);
    assert_eq!(serde_saphyr::from_str::<Value>(&listing("-o yaml")).unwrap(), from_json);

    let mut command = migrate();
    command.arg("get").arg(dir.path()).arg("--prefix").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut reader = command.spawn().unwrap();
    reader.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let after_closed_pipe = reader.wait_with_output().unwrap();
    assert!(after_closed_pipe.status.success() && after_closed_pipe.stderr.is_empty());
}
