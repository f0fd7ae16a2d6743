//! Users and roles between the v2 store's `/2` (`etcdserver/api/v2auth`) and the db. Both hash passwords with bcrypt.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::format::record::{Access, Permission, ROOT, Role, User, UserOptions, prefix_end};
use crate::format::v2::{AUTH, Content, Node, Store, elements};
use crate::member::Auth;
use crate::text::{count, printable, sample};

const USERS: &[u8] = b"users";
const ROLES: &[u8] = b"roles";
const ENABLED: &[u8] = b"enabled";
/// In v2, the role of anyone who gives no password.
const GUEST: &[u8] = b"guest";

#[derive(Serialize, Deserialize)]
struct V2User {
    user: String,
    #[serde(default)]
    password: String,
    roles: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct V2Role {
    role: String,
    permissions: V2Permissions,
}

#[derive(Serialize, Deserialize)]
struct V2Permissions {
    kv: Patterns,
}

/// Keys, or with a final `*`, prefixes.
#[derive(Serialize, Deserialize)]
struct Patterns {
    read: Option<Vec<String>>,
    write: Option<Vec<String>>,
}

fn listed<'a>(store: &'a Store, kind: &[u8]) -> impl Iterator<Item = (&'a Vec<u8>, &'a Node)> + use<'a> {
    store.root.get(&[AUTH, kind]).and_then(Node::children).into_iter().flatten()
}

pub fn accounts(store: &Store) -> u64 {
    listed(store, USERS).chain(listed(store, ROLES)).count() as u64
}

pub fn is_enabled(store: &Store) -> bool {
    store.root.get(&[AUTH, ENABLED]).and_then(Node::value) == Some(b"true")
}

fn parse<T: DeserializeOwned>(name: &[u8], node: &Node) -> Result<T> {
    node.value().and_then(|json| serde_json::from_slice(json).ok()).ok_or_else(|| {
        Error::refused(format!("the v2 user or role {} is unreadable", printable(name)))
            .hint("delete it with the etcd that runs now")
    })
}

fn two_sets() -> Error {
    Error::refused("v2 and v3 both have users or roles, and merging them would give each set the other's keys")
        .hint("delete one set with the etcd that runs now")
}

fn summary(auth: &Auth) -> String {
    let state = if auth.enabled { "on" } else { "off" };
    format!("{} and {} converted; auth is {state}", count(auth.users.len(), "user"), count(auth.roles.len(), "role"))
}

pub fn to_v3(store: &Store, auth: &mut Auth) -> Result<Vec<String>> {
    if accounts(store) == 0 && !is_enabled(store) {
        return Ok(Vec::new());
    }
    if !auth.users.is_empty() || !auth.roles.is_empty() {
        return Err(two_sets());
    }
    for (name, node) in listed(store, ROLES) {
        let Patterns { read, write } = parse::<V2Role>(name, node)?.permissions.kv;
        let mut ranges = BTreeMap::new();
        for (patterns, access) in [(read, Access::Read), (write, Access::Write)] {
            for pattern in patterns.iter().flatten().filter(|pattern| !pattern.is_empty()) {
                let range = match pattern.strip_suffix('*') {
                    // Every v2 key begins with a slash.
                    Some("") => (b"/".to_vec(), prefix_end(b"/")),
                    Some(prefix) => (prefix.into(), prefix_end(prefix.as_bytes())),
                    None => (pattern.clone().into(), Vec::new()),
                };
                let granted = ranges.entry(range).or_insert(access);
                *granted = if *granted == access { access } else { Access::ReadWrite };
            }
        }
        let permission = |((key, range_end), access): (_, Access)| Permission { access: access as i32, key, range_end };
        auth.roles.insert(
            name.clone(),
            Role { name: name.clone(), permissions: ranges.into_iter().map(permission).collect() },
        );
    }
    for (name, node) in listed(store, USERS) {
        let user: V2User = parse(name, node)?;
        let mut roles: Vec<Vec<u8>> = user.roles.into_iter().flatten().map(Into::into).collect();
        roles.extend((name == ROOT).then(|| ROOT.into()));
        roles.sort();
        roles.dedup();
        let options = Some(UserOptions::default());
        auth.users.insert(name.clone(), User { name: name.clone(), password: user.password.into(), roles, options });
    }
    auth.enabled = is_enabled(store);
    auth.revision += 1;
    if auth.enabled && !auth.users.contains_key(ROOT) {
        return Err(Error::refused("v2 auth is on but has no user root, without whom v3 auth cannot be")
            .hint("add that user with the etcd that runs now"));
    }
    let guests = auth.enabled && auth.roles.get(GUEST).is_some_and(|role| !role.permissions.is_empty());
    let warning = guests.then(|| "v3 has no anonymous access: role guest now applies only to users who have it".into());
    Ok([summary(auth)].into_iter().chain(warning).collect())
}

fn pattern(permission: &Permission) -> Option<String> {
    let key = str::from_utf8(&permission.key).ok();
    match (&permission.key[..], &permission.range_end[..]) {
        (_, []) => key.filter(|key| !key.ends_with('*')).map(Into::into),
        (start, [0]) if start <= &b"/"[..] => Some("/*".into()),
        (start, end) if end == prefix_end(start) => key.map(|prefix| format!("{prefix}*")),
        _ => None,
    }
}

pub fn from_v3(auth: &Auth, store: &mut Store) -> Result<Option<String>> {
    if auth.users.is_empty() && auth.roles.is_empty() {
        return Ok(None);
    }
    if accounts(store) > 0 {
        return Err(two_sets());
    }
    let mut unfit = Vec::new();
    let mut files = vec![(vec![AUTH], ENABLED, auth.enabled.to_string())];
    let text = |name: &[u8]| str::from_utf8(name).ok().filter(|_| elements(name) == [name]).map(String::from);

    // v2 builds role root in.
    for (name, role) in auth.roles.iter().filter(|(name, _)| *name != ROOT) {
        let patterns =
            |access| role.permissions.iter().filter(|p| p.allows(access)).map(pattern).collect::<Option<_>>();
        match (text(name), patterns(Access::Read), patterns(Access::Write)) {
            _ if name == GUEST && !role.permissions.is_empty() => {
                unfit.push("role guest (v2 would give its permissions to everyone)".into());
            }
            (Some(role), read @ Some(_), write @ Some(_)) => {
                let role = V2Role { role, permissions: V2Permissions { kv: Patterns { read, write } } };
                files.push((vec![AUTH, ROLES], name, serde_json::to_string(&role).expect("plain data")));
            }
            _ => unfit.push(format!("role {} (its name, or a range that is no key or prefix)", printable(name))),
        }
    }
    for (name, user) in &auth.users {
        let password = String::from_utf8(user.password.clone()).ok().filter(|hash| !hash.is_empty());
        match (text(name), password, user.roles.iter().map(|role| text(role)).collect()) {
            (Some(user), Some(password), roles @ Some(_)) => {
                let user = V2User { user, password, roles };
                files.push((vec![AUTH, USERS], name, serde_json::to_string(&user).expect("plain data")));
            }
            _ => unfit.push(format!("user {} (its name, or having no password)", printable(name))),
        }
    }
    if !unfit.is_empty() {
        return Err(Error::refused(format!("v2 auth cannot express {}", sample(unfit)))
            .hint("change or delete them with the etcd that runs now"));
    }
    // Turning v2 auth on makes a guest role that may do anything, unless there is one.
    if !auth.roles.contains_key(GUEST) {
        let kv = Patterns { read: Some(Vec::new()), write: Some(Vec::new()) };
        let role = V2Role { role: "guest".into(), permissions: V2Permissions { kv } };
        files.push((vec![AUTH, ROLES], GUEST, serde_json::to_string(&role).expect("plain data")));
    }
    store.root.remove(&[AUTH]);
    for (dir, name, json) in files {
        let siblings = store.root.make_dirs(&dir, store.index).expect("it was just emptied");
        siblings.insert(name.into(), Node::new(store.index, Content::File(json.into())));
    }
    Ok(Some(summary(auth)))
}
