//! Permissions, which etcd checks as it applies an entry, and changes to users and roles (`auth/store.go`).

use base64::Engine;

use crate::format::record::{Access, KeyRange, Permission, ROOT, Role, User, UserOptions};
use crate::format::request::{Header, V3};
use crate::member::Auth;
use crate::version::{Feature, Minor};

/// etcd's default for `--bcrypt-cost`.
const BCRYPT_COST: u32 = 10;

/// Whoever made a request.
pub struct Caller<'a> {
    auth: &'a Auth,
    user: Option<&'a User>,
    /// Whether the token dates from after the last change to auth.
    current: bool,
    pub version: Minor,
}

impl<'a> Caller<'a> {
    pub fn new(auth: &'a Auth, header: &Header, version: Minor) -> Self {
        let current = !version.has(Feature::EnforcedAuth) || header.auth_revision >= auth.revision.max(1);
        Self { auth, user: auth.users.get(&header.user), current, version }
    }

    pub fn is_admin(&self) -> bool {
        !self.auth.enabled || self.user.is_some_and(User::is_admin)
    }

    pub fn may(&self, access: Access, range: KeyRange<'_>) -> bool {
        !self.auth.enabled || self.current && (self.is_admin() || self.is_granted(access, range))
    }

    /// Whether the user's grants, taken together, leave no gap in the range.
    fn is_granted(&self, access: Access, range: KeyRange<'_>) -> bool {
        let roles = self.user.iter().flat_map(|user| &user.roles).filter_map(|role| self.auth.roles.get(role));
        let mut grants: Vec<_> =
            roles.flat_map(|role| &role.permissions).filter(|grant| grant.allows(access)).collect();
        if !self.version.has(Feature::OpenEndedPermissions) {
            // It takes the `\0` that stands for "no end" for the lowest of all ends.
            if range.end == [0] {
                return grants.iter().any(|grant| !grant.range_end.is_empty() && *grant.key <= *range.start);
            }
            grants.retain(|grant| grant.range_end != [0]);
        }
        grants.sort_by_key(|grant| &grant.key);
        let (mut covered_to, limit) = (range.start.to_vec(), range.limit());
        for grant in grants {
            if grant.key > covered_to {
                break;
            }
            let Some(end) = grant.range().limit() else { return true };
            covered_to = covered_to.max(end);
        }
        covered_to != range.start && limit.is_some_and(|limit| limit <= covered_to)
    }
}

/// Up to 3.4 the entry holds the password itself.
fn password_hash(plain: &[u8], hashed: &[u8], version: Minor) -> Option<Vec<u8>> {
    if !hashed.is_empty() || plain.is_empty() && version.has(Feature::HashedPasswords) {
        return base64::prelude::BASE64_STANDARD.decode(hashed).ok();
    }
    let hash = bcrypt::hash_with_result(plain, BCRYPT_COST).expect("the system has randomness");
    Some(hash.format_for_version(bcrypt::Version::TwoA).into())
}

fn is_valid(permission: &Permission) -> bool {
    !permission.key.is_empty() && permission.range().limit().is_none_or(|limit| permission.key < limit)
}

pub fn apply(auth: &mut Auth, request: &V3, version: Minor) {
    if let V3::AuthEnable(_) = request {
        auth.enabled |= auth.users.get(ROOT).is_some_and(User::is_admin);
    } else if change(auth, request, version).is_some() && version.has(Feature::EnforcedAuth) {
        auth.revision = auth.revision.max(1) + 1;
    }
}

/// `Some` if the request had an effect.
fn change(auth: &mut Auth, request: &V3, version: Minor) -> Option<()> {
    let guards_root = |name: &[u8]| auth.enabled && name == ROOT;
    match request {
        V3::AuthDisable(_) if auth.enabled => auth.enabled = false,
        V3::UserAdd(add) if !add.name.is_empty() && !auth.users.contains_key(&add.name) => {
            let options = add.options.or(version.has(Feature::PasswordlessUsers).then(UserOptions::default));
            let mut user = User { name: add.name.clone(), options, ..User::default() };
            if !user.is_passwordless() {
                user.password = password_hash(&add.password, &add.hashed_password, version)?;
            }
            auth.users.insert(add.name.clone(), user);
        }
        V3::UserDelete(user) if !guards_root(&user.name) => drop(auth.users.remove(&user.name)?),
        V3::UserChangePassword(change) => {
            let user = auth.users.get_mut(&change.name)?;
            if !user.is_passwordless() {
                user.password = password_hash(&change.password, &change.hashed_password, version)?;
            }
        }
        V3::UserGrantRole(grant) if grant.role == ROOT || auth.roles.contains_key(&grant.role) => {
            let roles = &mut auth.users.get_mut(&grant.user)?.roles;
            roles.insert(roles.binary_search(&grant.role).err()?, grant.role.clone());
        }
        V3::UserRevokeRole(revoke) if !(guards_root(&revoke.user) && revoke.role == ROOT) => {
            let roles = &mut auth.users.get_mut(&revoke.user)?.roles;
            roles.remove(roles.iter().position(|role| *role == revoke.role)?);
        }
        V3::RoleAdd(role) if !role.name.is_empty() && !auth.roles.contains_key(&role.name) => {
            auth.roles.insert(role.name.clone(), Role { name: role.name.clone(), permissions: Vec::new() });
        }
        V3::RoleDelete(role) if !guards_root(&role.name) => {
            auth.roles.remove(&role.name)?;
            auth.users.values_mut().for_each(|user| user.roles.retain(|name| *name != role.name));
        }
        V3::RoleGrantPermission(grant) => {
            let new = grant.permission.as_ref().filter(|permission| is_valid(permission))?;
            let permissions = &mut auth.roles.get_mut(&grant.role)?.permissions;
            // etcd looks for the same range only at the first permission with this key.
            match permissions.iter_mut().find(|old| old.key >= new.key).filter(|old| old.range() == new.range()) {
                Some(old) => old.access = new.access,
                None => permissions.insert(permissions.partition_point(|old| old.key <= new.key), new.clone()),
            }
        }
        V3::RoleRevokePermission(revoke) => {
            let permissions = &mut auth.roles.get_mut(&revoke.role)?.permissions;
            let revoked = KeyRange::new(&revoke.key, &revoke.range_end);
            permissions.extract_if(.., |permission| permission.range() == revoked).last()?;
        }
        _ => return None,
    }
    Some(())
}
