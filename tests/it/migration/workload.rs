//! Seeded random requests of every kind that changes state, many of which fail.

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Client, CompactionOptions, Compare, CompareOp, DeleteOptions,
    LeaseGrantOptions, Permission, PermissionType, PutOptions, Txn, TxnOp,
};
use fastrand::Rng;

use super::content::{ROOT, admin, v2_request};
use crate::support::{Etcd, Minor, block_on};

const YEAR: i64 = 31_536_000;

pub struct Workload {
    pub rng: Rng,
    /// Only requests that this minor has are made.
    level: Minor,
}

impl Workload {
    pub fn new(seed: u64, level: Minor) -> Self {
        Self { rng: Rng::with_seed(seed), level }
    }

    fn key(&mut self) -> String {
        format!("/{}/{}", self.rng.char('a'..='c'), self.rng.u8(..6))
    }

    fn prefix(&mut self) -> String {
        format!("/{}/", self.rng.char('a'..='c'))
    }

    fn value(&mut self) -> Vec<u8> {
        let length = self.rng.choice([0, 1, 1, 1, 1, 40, 5000]).unwrap();
        vec![self.rng.choice([0, b'x', 0xff]).unwrap(); length]
    }

    fn sometimes(&mut self, one_in: u8, since: Minor) -> bool {
        self.rng.u8(..one_in) == 0 && self.level >= since
    }

    fn put(&mut self, plain: bool, may_keep: bool) -> (Vec<u8>, Option<PutOptions>) {
        match self.rng.u8(..8) {
            0..=2 if !plain => (self.value(), Some(PutOptions::new().with_lease(self.rng.i64(1..6)))),
            3 if may_keep && self.level >= Minor(3, 2) => (Vec::new(), Some(PutOptions::new().with_ignore_value())),
            4 if may_keep && self.level >= Minor(3, 2) => (self.value(), Some(PutOptions::new().with_ignore_lease())),
            _ => (self.value(), None),
        }
    }

    fn delete(&mut self) -> (String, Option<DeleteOptions>) {
        match self.rng.u8(..12) {
            0 => (self.prefix(), Some(DeleteOptions::new().with_prefix())),
            1 => ("/c/3".into(), Some(DeleteOptions::new().with_from_key())),
            2 => (self.key(), Some(DeleteOptions::new().with_range(self.key()))),
            3 => (self.key(), Some(DeleteOptions::new().with_prev_key())),
            _ => (self.key(), None),
        }
    }

    fn compare(&mut self, revision: i64) -> Compare {
        let op = self.rng.choice([CompareOp::Equal, CompareOp::Greater, CompareOp::Less, CompareOp::NotEqual]).unwrap();
        let ranged = self.sometimes(4, Minor(3, 3));
        let key = if ranged { self.prefix() } else { self.key() };
        let at = self.rng.i64(0..=revision) * i64::from(self.rng.bool());
        let compare = match self.rng.u8(..5) {
            0 => Compare::version(key, op, self.rng.i64(0..3)),
            1 => Compare::create_revision(key, op, at),
            2 => Compare::value(key, op, self.value()),
            3 if self.level >= Minor(3, 3) => Compare::lease(key, op, self.rng.i64(0..4)),
            _ => Compare::mod_revision(key, op, at),
        };
        if ranged { compare.with_prefix() } else { compare }
    }

    /// A `plain` one has nothing on which etcd's patch releases disagree when they check permissions or alarms.
    fn txn(&mut self, revision: i64, plain: bool, nested: bool) -> Txn {
        let branch = |this: &mut Self| -> Vec<_> {
            (0..this.rng.u8(..4))
                .map(|n| match this.rng.u8(..6) {
                    0 if !plain && this.level >= Minor(3, 3) => TxnOp::txn(this.txn(revision, false, true)),
                    1 => {
                        let (key, options) = this.delete();
                        TxnOp::delete(key, options)
                    }
                    _ => {
                        // etcd panics on a put that keeps the value of a key which its own transaction deleted.
                        let (value, options) = this.put(plain, n == 0 && !nested);
                        TxnOp::put(this.key(), value, options)
                    }
                })
                .collect()
        };
        let compares: Vec<_> = (0..self.rng.u8(..3)).map(|_| self.compare(revision)).collect();
        Txn::new().when(compares).and_then(branch(self)).or_else(branch(self))
    }

    async fn key_request(&mut self, client: &mut Client, plain: bool) {
        let revision = client.status().await.map_or(1, |status| status.header().unwrap().revision());
        match self.rng.u8(..24) {
            0..=8 => {
                let (value, options) = self.put(plain, true);
                drop(client.put(self.key(), value, options).await);
            }
            9..=10 => {
                let (key, options) = self.delete();
                drop(client.delete(key, options).await);
            }
            11..=18 => drop(client.txn(self.txn(revision, plain, false)).await),
            19..=21 => {
                let id = LeaseGrantOptions::new().with_id(self.rng.i64(1..6));
                drop(client.lease_grant(YEAR + self.rng.i64(0..1000), Some(id)).await);
            }
            22 => drop(client.lease_revoke(self.rng.i64(1..6)).await),
            _ if plain => {}
            _ => drop(
                client.compact(self.rng.i64(2..revision / 2 + 3), Some(CompactionOptions::new().with_physical())).await,
            ),
        }
    }

    pub fn keys(&mut self, etcd: &Etcd, requests: usize) {
        block_on(async {
            let mut client = admin(etcd).await;
            for _ in 0..requests {
                self.key_request(&mut client, false).await;
            }
            client.put("/last", self.rng.u64(..).to_string(), None).await.unwrap();
        });
    }

    /// Raises NOSPACE, makes requests under it, and clears it.
    pub fn alarm(&mut self, etcd: &Etcd) {
        block_on(async {
            let mut client = admin(etcd).await;
            let mut member = AlarmOptions::new();
            member.with_member(client.status().await.unwrap().header().unwrap().member_id());
            client.alarm(AlarmAction::Activate, AlarmType::Nospace, Some(member.clone())).await.unwrap();
            for _ in 0..15 {
                self.key_request(&mut client, true).await;
            }
            client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(member)).await.unwrap();
        });
    }

    /// Turns auth on, and has alice write while her permissions change.
    pub fn auth(&mut self, etcd: &Etcd, requests: usize) {
        block_on(async {
            let mut client = etcd.client().await;
            for (user, role) in [("root", "root"), ("alice", "r0")] {
                client.user_add(user, format!("{user}-pw"), None).await.unwrap();
                client.role_add(role).await.unwrap();
                client.user_grant_role(user, role).await.unwrap();
            }
            client.role_grant_permission("r0", Permission::read_write("/a/").with_prefix()).await.unwrap();
            client.auth_enable().await.unwrap();
            let (mut root, mut alice) =
                (etcd.client_as(ROOT).await.unwrap(), etcd.client_as("alice:alice-pw").await.unwrap());
            for _ in 0..requests {
                let role = format!("r{}", self.rng.u8(..3));
                let access =
                    self.rng.choice([PermissionType::Read, PermissionType::Write, PermissionType::Readwrite]).unwrap();
                match self.rng.u8(..24) {
                    0..=1 => drop(root.role_add(role).await),
                    2..=3 => drop(root.user_grant_role("alice", role).await),
                    4..=5 => drop(
                        root.role_grant_permission(role, Permission::new(access, self.prefix()).with_prefix()).await,
                    ),
                    6 => drop(root.role_grant_permission(role, Permission::new(access, self.key())).await),
                    7 => drop(root.role_revoke_permission(role, self.key(), None).await),
                    8 if role != "r0" => drop(root.user_revoke_role("alice", role).await),
                    9 if role != "r0" => drop(root.role_delete(role).await),
                    10 => drop(alice.role_add("not-hers-to-add").await),
                    _ => self.key_request(&mut alice, true).await,
                }
            }
            root.put("/last", "with auth", None).await.unwrap();
        });
    }

    pub fn v2(&mut self, etcd: &Etcd, requests: usize) {
        for _ in 0..requests {
            let depth = self.rng.usize(1..4);
            let path: String = (0..depth).map(|_| format!("/{}", self.rng.char('p'..='r'))).collect();
            let method = self.rng.choice(["PUT", "PUT", "PUT", "PUT", "POST", "DELETE"]).unwrap();
            let mut query = Vec::new();
            let options = [
                (4, "dir=true"),
                (3, "ttl=9999999"),
                (5, "prevExist=true"),
                (8, "prevExist=false"),
                (8, "prevValue=v0"),
                (12, "prevIndex=9"),
                (3, "recursive=true"),
                (8, "refresh=true"),
            ];
            for (one_in, option) in options {
                query.extend(self.sometimes(one_in, Minor(2, 3)).then(|| option.to_owned()));
            }
            if !query.iter().any(|option| option.starts_with("dir") || option.starts_with("refresh")) {
                query.push(format!("value=v{}", self.rng.u8(..2)));
            }
            v2_request(etcd, &format!("{path}?{}", query.join("&")), &["-X", method]);
        }
    }
}
