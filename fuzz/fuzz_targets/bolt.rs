//! A db that loads must be written back to one that holds the same.
#![no_main]

use etcd_migrate_fuzz::file;
use etcd_migrate_fuzz::member::disk::{Disk, Ownership};
use etcd_migrate_fuzz::member::{Member, write};
use etcd_migrate_fuzz::version::Minor;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(member) = Member::load_snapshot(&file("db", bytes)) else { return };
    let _ = member.origin.db.as_ref().unwrap().check_pages();
    let copy = file("copy", &[]);
    std::fs::remove_file(&copy).unwrap();
    let mut out = Disk::default().create(&copy, Ownership::ours(0o600)).unwrap();
    if let Ok(written) = write::db(&member, Minor::NEWEST, &mut out) {
        write::compare_db(&member, &Member::load_snapshot(&copy).unwrap(), written.digest).unwrap();
    }
});
