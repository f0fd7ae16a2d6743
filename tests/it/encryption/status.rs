//! `encryption status`.

use super::*;

#[test]
fn without_a_config_it_counts_what_the_api_server_listed() {
    let fixture = kubernetes();
    let found = harmless(&fixture.path, || status(&fixture.path, None)).ok().json();
    let objects = fixture.expected["objects"].as_array().unwrap();
    let rows = found["values"].as_array().unwrap();
    for row in rows {
        assert_eq!(row["live"], objects.iter().filter(|object| object["resource"] == row["resource"]).count(), "{row}");
    }
    assert_eq!(rows.iter().map(|row| row["live"].as_u64().unwrap()).sum::<u64>(), objects.len() as u64);
    assert_eq!(found["plaintext"]["history"], fixture.expected["secret_history"].as_array().unwrap().len());
    encryption("status", &fixture.path, None, &["--etcd-data-prefix=/other"]).exits(3).says("--etcd-data-prefix");
}

#[test]
fn it_follows_plaintext_from_history_into_free_pages_and_the_wal() {
    const SECRETS: u64 = 300;
    let (root, etcd) = fresh_etcd();
    let (node, config) = (etcd.node.clone(), config(root.path(), &[keyed("aesgcm", "a", 1), identity()]));
    let plaintext = || {
        let found = status(&node.data_dir, Some(&config)).ok().json();
        let places = [&found["plaintext"]["live"], &found["plaintext"]["history"]];
        let residue = found["residue"].as_array().unwrap().iter().map(|place| &place["plaintext"]);
        (places.into_iter().chain(residue).map(|n| n.as_u64().unwrap()).collect::<Vec<_>>(), found["retirable"].clone())
    };
    put_secrets(&etcd, SECRETS as usize, None);
    put_secrets(&etcd, SECRETS as usize, Some(&config));
    etcd.stop();
    let (counts, retirable) = plaintext();
    assert_eq!((counts[0], counts[1], counts[3], retirable), (0, SECRETS, SECRETS, json!([])));

    let etcd = node.start(ETCD);
    compact(&etcd);
    etcd.stop();
    let (counts, retirable) = plaintext();
    assert_eq!((counts[1], counts[3], retirable), (0, SECRETS, json!(["identity"])));
    assert!(counts[2] > SECRETS / 2 && holds(&node.data_dir.join("member/snap/db"), MARK), "{counts:?}");

    rewrite(&node.data_dir, &config, &[]).ok().says("Rewrote 0 values");
    assert_eq!(plaintext().0, [0; 6]);
    assert!(!holds(&node.data_dir, MARK));
}

#[test]
fn plaintext_of_etcd2_is_found_in_its_snapshots_and_its_wal() {
    let found = status(&Fixture::new("k8s-1.9-etcd-2.3").path, None).ok().json();
    let live = found["plaintext"]["live"].as_u64().unwrap();
    assert!(live > 0);
    for place in [1, 3] {
        assert!(found["residue"][place]["plaintext"].as_u64().unwrap() >= live, "{}", found["residue"]);
    }
}

#[test]
fn a_key_is_retirable_only_when_no_value_needs_it_and_online_agrees_with_offline() {
    let (root, etcd) = fresh_etcd();
    let [a, b, c] = [("a:1", 1), ("b", 2), ("c", 3)].map(|(name, byte)| keyed("aesgcm", name, byte));
    let (all, only_b) = (config(root.path(), &[b.clone(), a.clone(), c]), config(root.path(), &[b]));
    put_secrets(&etcd, 3, None);
    put_secrets(&etcd, 3, Some(&config(root.path(), &[a])));
    compact(&etcd);
    put_secrets(&etcd, 2, Some(&all));
    etcd.etcdctl(&["del", "/registry/secrets/default/s2"]).ok();
    let both_ways = |config: &Path, code| {
        let [online, offline] = [Path::new(&etcd.url()), &etcd.node.data_dir].map(|data| {
            let mut found = status(data, Some(config)).exits(code).json();
            found["residue"].take();
            found["warnings"].take();
            found
        });
        assert_eq!(online, offline);
        online
    };
    let found = both_ways(&all, 0);
    let row = |key, live, history| json!({"resource": "secrets", "provider": "aesgcm", "key": key, "live": live, "history": history});
    assert_eq!(found["values"], json!([row("a:1", 0, 3), row("b", 2, 0)]));
    assert_eq!(found["retirable"], json!(["aesgcm:c"]));
    let unreadable = &both_ways(&only_b, 1)["unreadable"];
    assert_eq!(unreadable.as_array().unwrap().len(), 3);
    assert_eq!(
        (&unreadable[2]["key"], &unreadable[2]["live"]),
        (&json!("/registry/secrets/default/s2"), &json!(false))
    );
    encryption("status", etcd.url(), Some(&only_b), &["--old-encryption-config", text(&all)])
        .ok()
        .says("Readable only with the old configuration: 0 live, 3 in history");

    compact(&etcd);
    put(&etcd, "/other/secrets/default/a", "k8s:enc:aesgcm:v1:c:of another cluster");
    assert_eq!(both_ways(&all, 0)["retirable"], json!(["aesgcm:a:1"]));
    put(&etcd, "/registry/secrets/default/plain", "{}");
    encryption("status", etcd.url(), Some(&only_b), &[]).exits(1).says("needs identity");
}

#[test]
fn a_history_that_would_strain_etcd_is_left_unread_and_retires_no_key() {
    let (root, etcd) = fresh_etcd();
    let config = config(root.path(), &[keyed("aesgcm", "a", 1), keyed("aesgcm", "spare", 2)]);
    put_secrets(&etcd, 1, Some(&config));
    (0..140).for_each(|n| put(&etcd, &format!("/large/{n}"), vec![1; 1 << 20]));
    let findings = || {
        let found = status(etcd.url(), Some(&config)).ok().json();
        json!([found["history_read"], found["retirable"]])
    };
    assert_eq!(findings(), json!([false, []]));
    compact(&etcd);
    assert_eq!(findings(), json!([true, ["aesgcm:spare"]]));
}
