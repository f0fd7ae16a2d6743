//! The protobuf messages of requests (`etcdserverpb/{etcdserver,raft_internal,rpc}.proto`), less the fields that
//! cannot affect state. Text is `bytes` wherever a client chose it, since old servers never checked it for UTF-8.

use bytes::Bytes;

use crate::format::record::{AlarmKind, Permission, UserOptions};

/// A request to the v2 store. Times are Unix nanoseconds.
#[derive(Clone, PartialEq, prost::Message)]
pub struct V2 {
    #[prost(string, tag = 2)]
    pub method: String,
    #[prost(bytes = "vec", tag = 3)]
    pub path: Vec<u8>,
    #[prost(bytes = "vec", tag = 4)]
    pub value: Vec<u8>,
    #[prost(bool, tag = 5)]
    pub dir: bool,
    #[prost(bytes = "vec", tag = 6)]
    pub prev_value: Vec<u8>,
    #[prost(uint64, tag = 7)]
    pub prev_index: u64,
    #[prost(bool, optional, tag = 8)]
    pub prev_exist: Option<bool>,
    #[prost(int64, tag = 9)]
    pub expiration: i64,
    #[prost(bool, tag = 12)]
    pub recursive: bool,
    #[prost(int64, tag = 15)]
    pub time: i64,
    #[prost(bool, optional, tag = 17)]
    pub refresh: Option<bool>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Internal {
    #[prost(message, optional, tag = 100)]
    pub header: Option<Header>,
    #[prost(message, optional, boxed, tag = 2)]
    pub v2: Option<Box<V2>>,
    #[prost(
        oneof = "V3",
        tags = "3, 4, 5, 6, 7, 8, 9, 10, 11, 1000, 1011, 1012, 1013, 1100, 1101, 1102, 1103, 1104, 1105,\
                 1106, 1107, 1200, 1201, 1202, 1203, 1204, 1300, 1301, 1302, 9900"
    )]
    pub v3: Option<V3>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Header {
    #[prost(bytes = "vec", tag = 2)]
    pub user: Vec<u8>,
    #[prost(uint64, tag = 3)]
    pub auth_revision: u64,
}

/// What an `InternalRaftRequest` asks for.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum V3 {
    #[prost(message, tag = 3)]
    Range(Range),
    #[prost(message, tag = 4)]
    Put(Put),
    #[prost(message, tag = 5)]
    Delete(Delete),
    #[prost(message, tag = 6)]
    Txn(Txn),
    #[prost(message, tag = 7)]
    Compact(Compact),
    #[prost(message, tag = 8)]
    LeaseGrant(LeaseGrant),
    #[prost(message, tag = 9)]
    LeaseRevoke(LeaseRevoke),
    #[prost(message, tag = 10)]
    Alarm(AlarmChange),
    #[prost(message, tag = 11)]
    LeaseCheckpoint(LeaseCheckpoints),
    #[prost(message, tag = 1000)]
    AuthEnable(Ignored),
    #[prost(message, tag = 1011)]
    AuthDisable(Ignored),
    #[prost(message, tag = 1012)]
    Authenticate(Ignored),
    #[prost(message, tag = 1013)]
    AuthStatus(Ignored),
    #[prost(message, tag = 1100)]
    UserAdd(UserAdd),
    #[prost(message, tag = 1101)]
    UserDelete(Named),
    #[prost(message, tag = 1102)]
    UserGet(Named),
    #[prost(message, tag = 1103)]
    UserChangePassword(PasswordChange),
    #[prost(message, tag = 1104)]
    UserGrantRole(UserRole),
    #[prost(message, tag = 1105)]
    UserRevokeRole(UserRole),
    #[prost(message, tag = 1106)]
    UserList(Ignored),
    #[prost(message, tag = 1107)]
    RoleList(Ignored),
    #[prost(message, tag = 1200)]
    RoleAdd(Named),
    #[prost(message, tag = 1201)]
    RoleDelete(Named),
    #[prost(message, tag = 1202)]
    RoleGet(Named),
    #[prost(message, tag = 1203)]
    RoleGrantPermission(PermissionGrant),
    #[prost(message, tag = 1204)]
    RoleRevokePermission(PermissionRevoke),
    #[prost(message, tag = 1300)]
    ClusterVersion(ClusterVersion),
    #[prost(message, tag = 1301)]
    MemberAttributes(MemberAttributes),
    #[prost(message, tag = 1302)]
    Downgrade(Downgrade),
    #[prost(message, tag = 9900)]
    DowngradeTest(Ignored),
}

/// A request whose fields do not matter.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Ignored {}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Range {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub range_end: Bytes,
    #[prost(int64, tag = 4)]
    pub revision: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Put {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub value: Bytes,
    #[prost(int64, tag = 3)]
    pub lease: i64,
    #[prost(bool, tag = 4)]
    pub prev_kv: bool,
    #[prost(bool, tag = 5)]
    pub ignore_value: bool,
    #[prost(bool, tag = 6)]
    pub ignore_lease: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Delete {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub range_end: Bytes,
    #[prost(bool, tag = 3)]
    pub prev_kv: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Txn {
    #[prost(message, repeated, tag = 1)]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = 2)]
    pub success: Vec<Step>,
    #[prost(message, repeated, tag = 3)]
    pub failure: Vec<Step>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Step {
    #[prost(oneof = "Operation", tags = "1, 2, 3, 4")]
    pub operation: Option<Operation>,
}

/// One step of a transaction.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Operation {
    #[prost(message, tag = 1)]
    Range(Range),
    #[prost(message, tag = 2)]
    Put(Put),
    #[prost(message, tag = 3)]
    Delete(Delete),
    #[prost(message, tag = 4)]
    Txn(Txn),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Relation {
    Equal = 0,
    Greater = 1,
    Less = 2,
    NotEqual = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Subject {
    Version = 0,
    Created = 1,
    Modified = 2,
    Value = 3,
    Lease = 4,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Compare {
    #[prost(enumeration = "Relation", tag = 1)]
    pub relation: i32,
    #[prost(enumeration = "Subject", tag = 2)]
    pub subject: i32,
    #[prost(bytes = "bytes", tag = 3)]
    pub key: Bytes,
    #[prost(int64, tag = 4)]
    pub version: i64,
    #[prost(int64, tag = 5)]
    pub create_revision: i64,
    #[prost(int64, tag = 6)]
    pub mod_revision: i64,
    #[prost(bytes = "bytes", tag = 7)]
    pub value: Bytes,
    #[prost(int64, tag = 8)]
    pub lease: i64,
    #[prost(bytes = "bytes", tag = 64)]
    pub range_end: Bytes,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Compact {
    #[prost(int64, tag = 1)]
    pub revision: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LeaseGrant {
    #[prost(int64, tag = 1)]
    pub ttl: i64,
    #[prost(int64, tag = 2)]
    pub id: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LeaseRevoke {
    #[prost(int64, tag = 1)]
    pub id: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LeaseCheckpoints {
    #[prost(message, repeated, tag = 1)]
    pub checkpoints: Vec<LeaseCheckpoint>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LeaseCheckpoint {
    #[prost(int64, tag = 1)]
    pub id: i64,
    #[prost(int64, tag = 2)]
    pub remaining_ttl: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum AlarmAction {
    Get = 0,
    Activate = 1,
    Deactivate = 2,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct AlarmChange {
    #[prost(enumeration = "AlarmAction", tag = 1)]
    pub action: i32,
    #[prost(uint64, tag = 2)]
    pub member_id: u64,
    #[prost(enumeration = "AlarmKind", tag = 3)]
    pub kind: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Named {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct UserAdd {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub password: Vec<u8>,
    #[prost(message, optional, tag = 3)]
    pub options: Option<UserOptions>,
    #[prost(bytes = "vec", tag = 4)]
    pub hashed_password: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PasswordChange {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub password: Vec<u8>,
    #[prost(bytes = "vec", tag = 3)]
    pub hashed_password: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct UserRole {
    #[prost(bytes = "vec", tag = 1)]
    pub user: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub role: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PermissionGrant {
    #[prost(bytes = "vec", tag = 1)]
    pub role: Vec<u8>,
    #[prost(message, optional, tag = 2)]
    pub permission: Option<Permission>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PermissionRevoke {
    #[prost(bytes = "vec", tag = 1)]
    pub role: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = 3)]
    pub range_end: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ClusterVersion {
    #[prost(string, tag = 1)]
    pub version: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct MemberAttributes {
    #[prost(uint64, tag = 1)]
    pub member_id: u64,
    #[prost(message, optional, tag = 2)]
    pub attributes: Option<Attributes>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Attributes {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, repeated, tag = 2)]
    pub client_urls: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Downgrade {
    #[prost(bool, tag = 1)]
    pub enabled: bool,
    #[prost(string, tag = 2)]
    pub version: String,
}
