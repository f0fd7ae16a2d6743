//! What a real server says it holds, in the form of a fixture's `expected.json`.

use base64::prelude::*;
use etcd_client::{AlarmAction, AlarmType, Client, GetOptions, KeyValue};
use etcd_migrate::client::kv;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::support::{Etcd, Minor, block_on, eventually};

pub const ROOT: &str = "root:root-pw";

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Sets `value`, or for a large one its length and hash.
fn with_value(mut object: Value, value: &[u8]) -> Value {
    object["value"] = if value.len() > 65_536 { Value::Null } else { base64(value).into() };
    if value.len() > 65_536 {
        object["value_len"] = value.len().into();
        object["value_sha256"] = hex::encode(digest(&SHA256, value)).into();
    }
    object
}

/// Logs in as root if the server wants that.
pub async fn admin(etcd: &Etcd) -> Client {
    match etcd.client_as(ROOT).await {
        Ok(client) => client,
        Err(_) => etcd.client().await,
    }
}

async fn all_keys(client: &Client, revision: i64) -> Result<(i64, Vec<KeyValue>), etcd_client::Error> {
    let mut response = kv(client).get("", Some(GetOptions::new().with_all_keys().with_revision(revision))).await?;
    Ok((response.header().unwrap().revision(), response.take_kvs()))
}

/// The `v3` part of `expected.json`, with the history at `past` revisions or else at three of its own choice.
pub fn v3(etcd: &Etcd, past: Option<&Value>) -> Value {
    block_on(async {
        let mut client = admin(etcd).await;
        let (revision, kvs) = all_keys(&client, 0).await.unwrap();
        let (mut oldest, mut readable) = (1, revision);
        while oldest < readable {
            let middle = oldest.midpoint(readable);
            match client.get("x", Some(GetOptions::new().with_revision(middle))).await {
                Ok(_) => readable = middle,
                Err(error) if error.to_string().contains("compacted") => oldest = middle + 1,
                Err(error) => panic!("{error}"),
            }
        }
        let mut history = Vec::new();
        let given = past.map(|past| list(past).iter().map(|at| at["revision"].as_i64().unwrap()).collect());
        for at in given.unwrap_or(vec![oldest, oldest.midpoint(revision), oldest.max(revision - 1)]) {
            let (_, kvs) = all_keys(&client, at).await.unwrap();
            let line = |kv: &KeyValue| {
                let numbers =
                    [kv.create_revision(), kv.mod_revision(), kv.version(), kv.lease()].map(|n| n.to_string());
                format!("{} {} {}\n", hex::encode(kv.key()), hex::encode(kv.value()), numbers.join(" "))
            };
            let sha256 = hex::encode(digest(&SHA256, kvs.iter().map(line).collect::<String>().as_bytes()));
            history.push(json!({"revision": at, "count": kvs.len(), "sha256": sha256}));
        }
        let key = |kv: &KeyValue| {
            let object = json!({"key": base64(kv.key()), "create_revision": kv.create_revision(),
                "mod_revision": kv.mod_revision(), "version": kv.version(), "lease": kv.lease().to_string()});
            with_value(object, kv.value())
        };
        let alarms = client.alarm(AlarmAction::Get, AlarmType::None, None).await.unwrap();
        let alarm = |alarm: &etcd_client::AlarmMember| json!({"member_id": format!("{:x}", alarm.member_id()), "alarm": format!("{:?}", alarm.alarm()).to_uppercase()});
        let hash = client.hash_kv(0).await.ok().map(|hash| {
            json!({"hash": hash.hash(), "revision": hash.header().unwrap().revision(), "compact_revision": hash.compact_version()})
        });
        assert_eq!(hash.is_some(), etcd.minor >= Minor(3, 3));
        json!({
            "revision": revision,
            "compact_revision": if oldest == 1 { 0 } else { oldest },
            "kvs": kvs.iter().map(key).collect::<Vec<_>>(),
            "past": history,
            "leases": leases(etcd, &mut client, &kvs).await,
            "auth": auth(etcd, &mut client).await,
            "alarms": alarms.alarms().iter().map(alarm).collect::<Vec<_>>(),
            "hashkv": hash,
        })
    })
}

/// Before 3.3 leases cannot be listed, so there it is those that have keys.
async fn leases(etcd: &Etcd, client: &mut Client, kvs: &[KeyValue]) -> Vec<Value> {
    let mut ids: std::collections::BTreeSet<_> = kvs.iter().map(KeyValue::lease).filter(|id| *id != 0).collect();
    if etcd.minor >= Minor(3, 3) {
        ids.extend(client.leases().await.unwrap().leases().iter().map(|lease| lease.id()));
    }
    let mut leases = Vec::new();
    for id in ids {
        let ttl = client.lease_time_to_live(id, None).await.unwrap().granted_ttl();
        leases.push(json!({"id": id.to_string(), "granted_ttl": ttl}));
    }
    leases
}

async fn auth(etcd: &Etcd, client: &mut Client) -> Value {
    let (mut users, mut roles) = (Vec::new(), Vec::new());
    for name in client.user_list().await.unwrap().users() {
        users.push(json!({"name": name, "roles": client.user_get(name).await.unwrap().roles()}));
    }
    for name in client.role_list().await.unwrap().roles() {
        let permission = |p: &etcd_client::Permission| {
            let access = ["READ", "WRITE", "READWRITE"][p.get_type() as usize];
            json!({"type": access, "key": base64(p.key()), "range_end": base64(p.range_end())})
        };
        // Newer servers make up a permission for root, who needs none.
        let permissions = if name == "root" { Vec::new() } else { client.role_get(name).await.unwrap().permissions() };
        roles.push(json!({"name": name, "permissions": permissions.iter().map(permission).collect::<Vec<_>>()}));
    }
    // Judged by what it is for: whether a stranger can read.
    let enabled = etcd.client().await.get("x", None).await.is_err();
    let status = (etcd.minor >= Minor(3, 5)).then(|| {
        etcd.etcdctl(&[&["auth", "status", "-w", "json"][..], if enabled { &["--user", ROOT] } else { &[] }].concat())
    });
    json!({"enabled": enabled, "revision": status.map(|status| status.ok().json()["authRevision"].clone()), "users": users, "roles": roles})
}

/// Of the lease of one of `v3`'s keys.
pub fn granted_ttl(v3: &Value, kv: &Value) -> Option<i64> {
    let lease = list(&v3["leases"]).iter().find(|lease| lease["id"] == kv["lease"]);
    lease.map(|lease| lease["granted_ttl"].as_i64().unwrap())
}

/// Compares what both servers can tell.
#[track_caller]
pub fn assert_same_v3(found: &Value, expected: &Value, context: &str) {
    for field in ["revision", "compact_revision", "past", "alarms"] {
        assert_eq!(found[field], expected[field], "{field} of {context}");
    }
    assert_same_list(list(&found["kvs"]), list(&expected["kvs"]), context);
    for field in ["enabled", "users", "roles"] {
        assert_eq!(found["auth"][field], expected["auth"][field], "auth {field} of {context}");
    }
    let both_list_leases = !found["hashkv"].is_null() && !expected["hashkv"].is_null();
    let leases = |side: &Value| {
        let in_use =
            |lease: &&Value| both_list_leases || list(&side["kvs"]).iter().any(|kv| kv["lease"] == lease["id"]);
        let mut leases: Vec<_> = list(&side["leases"]).iter().filter(in_use).cloned().collect();
        leases.sort_by_key(|lease| lease["id"].to_string());
        leases
    };
    assert_eq!(leases(found), leases(expected), "leases of {context}");
    for pointer in ["/hashkv", "/auth/revision"] {
        let (found, expected) = (found.pointer(pointer).unwrap(), expected.pointer(pointer).unwrap());
        assert!(
            found.is_null() || expected.is_null() || found == expected,
            "{pointer} of {context}: {found} != {expected}"
        );
    }
}

/// Shows the first difference rather than both lists.
#[track_caller]
pub fn assert_same_list(found: &[Value], expected: &[Value], context: &str) {
    found.iter().zip(expected).for_each(|(found, expected)| assert_eq!(found, expected, "{context}"));
    assert_eq!(found.len(), expected.len(), "{context}");
}

/// The cluster id and the members, whose client URLs change with the port that a test picks.
pub fn identity(etcd: &Etcd) -> Value {
    let answer = block_on(async { admin(etcd).await.member_list().await.unwrap() });
    let header = answer.header().unwrap();
    let member = |m: &etcd_client::Member| json!({"id": format!("{:x}", m.id()), "name": m.name(), "peer_urls": m.peer_urls(), "is_learner": m.is_learner()});
    json!({"cluster_id": format!("{:x}", header.cluster_id()), "member_id": format!("{:x}", header.member_id()),
        "members": answer.members().iter().map(member).collect::<Vec<_>>()})
}

/// A request to the v2 API, as root where v2 auth is on.
pub fn v2_request(etcd: &Etcd, path: &str, curl_flags: &[&str]) -> Value {
    let escape = |byte: u8| match byte {
        b'!'..=b'~' if byte != b'%' && byte != b'#' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let path = format!("/v2/keys{}", path.bytes().map(escape).collect::<String>());
    let answer = etcd.http(&path, &[&["-u", ROOT], curl_flags].concat()).ok();
    serde_json::from_str(&answer.stdout).unwrap_or(Value::Null)
}

/// The v2 nodes as `expected.json` lists them. Hidden ones are listed by no server, so they must be named.
pub fn v2(etcd: &Etcd, hidden: &[&str]) -> Vec<Value> {
    let get = |key: &str| v2_request(etcd, &format!("{key}?recursive=true&quorum=true"), &[])["node"].take();
    let mut pending = vec![eventually("the v2 API", || Some(get("/")).filter(|root| !root.is_null()))];
    pending.extend(hidden.iter().map(|key| get(key)));
    let mut nodes = std::collections::BTreeMap::new();
    while let Some(node) = pending.pop() {
        pending.extend(list(&node["nodes"]).iter().cloned());
        let Some(key) = node["key"].as_str() else { continue };
        let mut flat = json!({"key": key, "dir": node["dir"] == true, "value": null, "created_index": node["createdIndex"],
            "modified_index": node["modifiedIndex"], "expiration": node["expiration"], "hidden": key.contains("/_")});
        if node["dir"] != true {
            flat = with_value(flat, node["value"].as_str().unwrap_or("").as_bytes());
        }
        nodes.insert(key.to_owned(), flat);
    }
    nodes.into_values().collect()
}

/// Asserts that the server has these v2 nodes and no others.
#[track_caller]
pub fn assert_serves_v2(etcd: &Etcd, expected: &[Value], context: &str) {
    let key = |node: &Value| node["key"].as_str().unwrap().to_owned();
    let hidden: Vec<_> = expected.iter().filter(|node| node["hidden"] == true).map(key).collect();
    let mut expected = expected.to_vec();
    expected.sort_by_key(key);
    assert_same_list(&v2(etcd, &hidden.iter().map(String::as_str).collect::<Vec<_>>()), &expected, context);
}
