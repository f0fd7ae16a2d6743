//! Damaged files give an error that names the file and the place, or the right result. Never anything else.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use etcd_migrate::error::Result;
use etcd_migrate::format::raft::SnapshotMark;
use etcd_migrate::format::snap::{self, Snap};
use etcd_migrate::format::wal;
use etcd_migrate::member::{Layout, Member, Replay, write};
use proptest::prelude::*;

use super::{WAL, on_dir, seeded, small, verify};
use crate::support::{Minor, migrate_to, tree};

const DB: &str = "member/snap/db";

/// A fixture's files in memory, to be laid out many times.
struct Files(Vec<(PathBuf, Vec<u8>)>);

impl Files {
    fn of(name: &str) -> Self {
        let fixture = small(name);
        let files = tree(&fixture.path).into_keys().filter(|path| fixture.path.join(path).is_file());
        Self(files.map(|path| (path.clone(), fs::read(fixture.path.join(path)).unwrap())).collect())
    }

    /// Damages the last file whose name ends so.
    fn with(&self, suffix: &str, damage: impl FnOnce(&mut Vec<u8>)) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        let mut files = self.0.clone();
        damage(&mut files.iter_mut().rfind(|(path, _)| path.to_str().unwrap().ends_with(suffix)).unwrap().1);
        for (path, bytes) in files {
            fs::create_dir_all(dir.path().join(&path).parent().unwrap()).unwrap();
            fs::write(dir.path().join(path), bytes).unwrap();
        }
        dir
    }
}

static KILLED: LazyLock<Files> = LazyLock::new(|| Files::of("v3.4-kill9"));
static V2: LazyLock<Files> = LazyLock::new(|| Files::of("v2.3-auth"));

fn load(dir: &Path) -> Result<(Member, write::Digest)> {
    let member = Member::load(&Layout::new(dir, None), Replay::Committed)?;
    let digest = write::measure_db(&member, Minor::NEWEST)?.digest;
    member.origin.db.as_ref().map(|db| db.check_pages()).transpose()?;
    Ok((member, digest))
}

/// The loaded member, or `None` after checking that the error says where the damage is.
fn loaded_or_located(dir: &Path) -> Option<(Member, write::Digest)> {
    let located = |message: &str| message.contains(dir.to_str().unwrap()) && message.contains("byte");
    load(dir).inspect_err(|error| assert!(located(&error.message), "{error}")).ok()
}

fn used(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte != 0).unwrap()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_flipped_bit_in_a_wal_or_a_snap_is_found_or_harmless(v2: bool, in_wal: bool, place: prop::sample::Index, bit in 0..8_u8) {
        let files = if v2 { &V2 } else { &KILLED };
        let (whole, digest) = load(files.with(".wal", |_| ()).path()).unwrap();
        let dir = files.with(if in_wal { ".wal" } else { ".snap" }, |bytes| {
            let at = place.index(used(bytes));
            bytes[at] ^= 1 << bit;
        });
        if let Some((member, found)) = loaded_or_located(dir.path()) {
            prop_assert!(found == digest && member.v2 == whole.v2 && member.v3.leases == whole.v3.leases);
        }
    }

    #[test]
    fn a_wal_cut_anywhere_is_an_interrupted_write_or_an_error(place: prop::sample::Index, zero_filled: bool) {
        let dir = KILLED.with(".wal", |bytes| {
            let (length, end) = (bytes.len(), place.index(used(bytes)));
            bytes.truncate(if zero_filled { end / 512 * 512 } else { end });
            bytes.resize(if zero_filled { length } else { end }, 0);
        });
        if let Some((member, _)) = loaded_or_located(dir.path()) {
            prop_assert!(member.raft.applied >= member.origin.consistent_index);
        }
    }

    /// bbolt has no checksums, so nothing can notice a changed value. A lost row must be noticed.
    #[test]
    fn damage_to_the_structure_of_a_db_loses_no_row_quietly(page in 2..27_usize, at in 0..64_usize, garbage: u8, cut: bool) {
        let (_, whole) = load(KILLED.with(DB, |_| ()).path()).unwrap();
        let dir = KILLED.with(DB, |bytes| match cut {
            true => bytes.truncate(page * 4096 + at),
            false => bytes[page * 4096 + at] = garbage,
        });
        if let Some((_, found)) = loaded_or_located(dir.path()) {
            prop_assert_eq!(found.rows, whole.rows);
        }
    }

    #[test]
    fn arbitrary_bytes_are_no_file_of_etcd(bytes in prop::collection::vec(any::<u8>(), 0..300), suffix in "wal|snap/db") {
        prop_assert!(loaded_or_located(KILLED.with(&suffix, |file| *file = bytes).path()).is_none());
    }
}

/// Both `migrate` and `verify` say `what`, and nothing changes.
#[track_caller]
fn assert_reported(dir: &Path, what: &str) {
    let before = tree(dir);
    for target in ["3.5", "3.7"] {
        migrate_to(dir, target, &[]).exits(1).says(what);
    }
    on_dir("plan", dir, &["--target-version", "3.7"]).exits(1).says(what);
    verify(dir).exits(1).says(what).says("Would be lost").says("What to do");
    assert_eq!(tree(dir), before);
}

#[test]
fn a_branch_that_points_to_itself_is_a_cycle() {
    let dir = KILLED.with(DB, |bytes| {
        for page in bytes.as_chunks_mut::<4096>().0.iter_mut().filter(|page| page[8..10] == [1, 0]) {
            page.copy_within(0..8, 24);
        }
    });
    assert_reported(dir.path(), "cycle");
}

#[test]
fn a_freelist_that_names_a_page_beyond_the_db_is_reported() {
    let fixture = small("v3.5-kill9");
    migrate_to(&fixture.path, "3.7", &[]).ok();
    let db = fixture.path.join("member/snap/db");
    let mut bytes = fs::read(&db).unwrap();
    for page in [bytes.len() as u64 / 4096, u64::MAX - 1, u64::MAX] {
        // In a db that migrate wrote, page 2 is an empty freelist.
        let freelist = &mut bytes[2 * 4096..];
        freelist[10] = 1;
        freelist[16..24].copy_from_slice(&page.to_le_bytes());
        fs::write(&db, &bytes).unwrap();
        verify(&fixture.path).exits(1).says(&format!("page 2 lists page {page} as free, which the db does not have"));
    }
}

#[test]
fn an_absurd_length_in_the_wal_is_not_taken_for_its_end() {
    let mut offsets = Vec::new();
    let visit = |offset, _: wal::Record<'_>| {
        offsets.push(offset as usize);
        Ok(())
    };
    wal::read_segment(&KILLED.with(WAL, |_| ()).path().join(WAL), true, visit).unwrap();
    let at = offsets[offsets.len() - 9];
    let dir = KILLED.with(WAL, |bytes| bytes[at + 6] = 0x7f);
    assert_reported(dir.path(), &format!("0000.wal is damaged at byte {at}"));
    verify(dir.path()).says("after revision").says("snapshot restore");
}

#[test]
fn a_block_of_zeros_in_the_wal_is_not_taken_for_its_end() {
    let whole = load(V2.with(".wal", |_| ()).path()).unwrap().0;
    let size = V2.0.iter().rfind(|(path, _)| path.extension().is_some_and(|end| end == "wal")).unwrap().1.len();
    for block in (size / 512).saturating_sub(20)..size / 512 - 3 {
        let dir = V2.with(".wal", |bytes| bytes[block * 512..][..1024].fill(0));
        assert!(loaded_or_located(dir.path()).is_none_or(|(member, _)| member.v2 == whole.v2), "block {block}");
    }
}

#[test]
fn a_db_older_than_its_snapshot_is_refused() {
    let fixture = small("v3.4-pending-snapdb");
    let received = tree(&fixture.path).into_keys().find(|path| path.to_str().unwrap().ends_with(".snap.db")).unwrap();
    fs::remove_file(fixture.path.join(received)).unwrap();
    assert_reported(&fixture.path, "older than its snapshot");
    fs::remove_file(fixture.path.join(DB)).unwrap();
    assert_reported(&fixture.path, "db is missing");
}

#[test]
fn deep_json_is_an_error_and_no_stack_overflow() {
    let dir = tempfile::tempdir().unwrap();
    let (path, node) = (dir.path().join("deep.snap"), r#"{"Children":{"a":"#);
    fs::write(
        &path,
        snap::encode(&SnapshotMark::default(), format!(r#"{{"Root":{}"#, node.repeat(500_000)).into()).concat(),
    )
    .unwrap();
    let error = Snap::read(&path).unwrap().into_store(&path).err().unwrap();
    assert!(error.message.contains("deep.snap is damaged at byte") && error.message.contains("60 levels"), "{error}");
}

#[test]
fn a_damaged_snap_that_older_files_make_up_for_is_reported_and_costs_nothing() {
    let dir = V2.with(".snap", |bytes| bytes.truncate(100));
    verify(dir.path()).exits(1).says(".snap is damaged").says("Would be lost: Nothing");
    assert!(load(dir.path()).unwrap().0.v2 == load(V2.with(".snap", |_| ()).path()).unwrap().0.v2);
}

#[test]
fn verify_names_keys_whose_lease_is_gone() {
    use etcd_migrate::member::{DataDir, Original};
    let dir = KILLED.with(DB, |_| ());
    verify(dir.path()).ok().says("No fault found");
    let mut locked = DataDir::lock(&Layout::new(dir.path(), None), Default::default()).unwrap();
    let mut member = locked.load(Replay::Safe).unwrap();
    member.v3.leases.clear();
    locked.rewrite(&mut member, Original::Delete).unwrap();
    drop(locked);
    verify(dir.path()).exits(1).says("keys whose lease is gone: /").says("never expire");
}

#[test]
fn verify_names_a_voter_that_only_raft_has() {
    let dir = V2.with(".snap", |bytes| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &bytes).unwrap();
        let whole = Snap::read(file.path()).unwrap();
        let mut mark = whole.mark.clone();
        mark.conf_state.as_mut().unwrap().voters.push(0xbad);
        let mut store = whole.into_store(file.path()).unwrap();
        let cluster = store.root.remove(&[b"0"]).unwrap();
        *bytes = snap::encode(&mark, store.to_json(&cluster).unwrap()).concat();
    });
    verify(dir.path()).exits(1).says("disagree on bad");
}

#[test]
fn transactions_nest_up_to_the_stated_limit() {
    use etcd_migrate::format::raft::Entry;
    use etcd_migrate::format::request::{Internal, Operation, Request, Step, Txn, V3};
    let parses = |depth| {
        let around = |operation| Txn { success: vec![Step { operation: Some(operation) }], ..Txn::default() };
        let txn = (1..depth).fold(around(Operation::Put(Default::default())), |inner, _| around(Operation::Txn(inner)));
        let data = prost::Message::encode_to_vec(&Internal { v3: Some(V3::Txn(txn)), ..Internal::default() });
        Request::parse(&Entry { data: data.into(), ..Entry::default() }).is_some()
    };
    assert_eq!([49, 50].map(parses), [true, false]);
}
