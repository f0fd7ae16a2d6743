//! Every pair of minors, both ways, on real servers, with writes before and after.

use etcd_migrate::version::Feature;

use super::content::{self, assert_same_v3, assert_serves_v2};
use super::workload::Workload;
use super::{copy, recorded, verify, version};
use crate::support::{Etcd, Minor, Node, etcd, migrate_to};

/// From `home` to each later minor and back. `write` changes the data, and returns a check for exactly that data.
fn there_and_back<C: Fn(&Etcd, &str)>(home: Minor, storage: &str, others: &[Minor], write: impl Fn(&Etcd) -> C) {
    let root = tempfile::tempdir().unwrap();
    let start = Node::new(root.path().join("start")).with(&["--snapshot-count=50"]);
    let etcd = start.start(home);
    etcd.wait_for_own_version();
    let at_start = write(&etcd);
    etcd.stop();
    for away in others.iter().filter(|away| **away > home) {
        let node = Node { data_dir: root.path().join(away.to_string()), ..start.clone() };
        copy(&start.data_dir, &node.data_dir);
        let visit = |target: Minor, check: &C| {
            migrate_to(&node.data_dir, version(target), &[]).ok();
            assert_eq!(recorded(&node.data_dir), format!("{}/{storage}", version(target)));
            let etcd = node.start(target);
            etcd.wait_for_own_version();
            check(&etcd, &format!("{home} to {away} and back, at {target}"));
            let check = write(&etcd);
            etcd.stop();
            check
        };
        visit(home, &visit(*away, &at_start));
        verify(&node.data_dir).ok();
    }
}

fn v3_from(minor: u64) {
    there_and_back(Minor(3, minor), "etcd3", &etcd::bootable(), |etcd| {
        Workload::new(minor * 10 + etcd.minor.1, etcd.minor).keys(etcd, 60);
        let (expected, ids) = (content::v3(etcd, None), content::identity(etcd));
        move |etcd: &Etcd, context: &str| {
            assert_same_v3(&content::v3(etcd, Some(&expected["past"])), &expected, context);
            assert_eq!(content::identity(etcd), ids, "{context}");
        }
    });
}

#[test]
fn v3_data_between_3_1_or_3_2_and_every_later_minor() {
    (1..=2).for_each(v3_from);
}

#[test]
fn v3_data_between_3_3_to_3_6_and_every_later_minor() {
    (3..=6).for_each(v3_from);
}

#[test]
fn v2_data_between_every_two_minors_that_serve_it() {
    let minors: Vec<_> = etcd::bootable().into_iter().filter(|minor| minor.has(Feature::V2Data)).collect();
    for home in &minors[..minors.len() - 1] {
        there_and_back(*home, "etcd2", &minors, |etcd| {
            Workload::new(home.1 * 10 + etcd.minor.1, etcd.minor).v2(etcd, 25);
            let expected = content::v2(etcd, &[]);
            assert!(!expected.is_empty());
            move |etcd: &Etcd, context: &str| assert_serves_v2(etcd, &expected, context)
        });
    }
}
