//! The host's side of the `crypto` and `kms` interfaces.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::component::{Resource, ResourceTable};

use super::bindings::etcd_migrate::plugin::{crypto, kms};
use super::key::{Key, Random, Secret};
use super::kms::{Kms, Wrapped};
use super::{Cipher, Fault};
use crate::error::{Error, Result};

/// With these two, a guest cannot make the host hold much more than its own memory.
const MAX_KEYS: usize = 16 * 1024;
const MAX_SECRET_BYTES: usize = 16 * 1024;
const MAX_RANDOM_BYTES: u32 = 64 * 1024;

type Handle = Resource<Key>;
/// The outer error ends the guest's call.
type Answer<T> = wasmtime::Result<T>;

pub struct Host {
    keys: ResourceTable,
    random: Random,
    kms: Option<Arc<Kms>>,
    /// Time spent waiting for the KMS, which has its own timeouts and does not count against the guest.
    pub waited: Duration,
}

impl Host {
    pub fn new(kms: Option<Arc<Kms>>) -> Self {
        let mut keys = ResourceTable::new();
        keys.set_max_capacity(MAX_KEYS);
        Self { keys, random: Random::default(), kms, waited: Duration::ZERO }
    }

    pub fn lend(&mut self, secret: Secret) -> Answer<Handle> {
        wasmtime::ensure!(secret.expose().len() <= MAX_SECRET_BYTES, "a key is too long");
        Ok(self.keys.push(Key::new(secret))?)
    }

    fn ask<T>(&mut self, call: impl FnOnce(&Arc<Kms>) -> Result<T>) -> Answer<T> {
        let unnamed = || Error::usage("the provider calls a KMS, and its configuration has no `endpoint`");
        let start = Instant::now();
        let answer = call(self.kms.as_ref().ok_or_else(unnamed)?)?;
        self.waited += start.elapsed();
        Ok(answer)
    }
}

impl crypto::Host for Host {
    fn random(&mut self, length: u32) -> Answer<Vec<u8>> {
        wasmtime::ensure!(length <= MAX_RANDOM_BYTES, "it asked for too many random bytes");
        Ok(self.random.bytes(length as usize))
    }
}

impl crypto::HostKey for Host {
    fn new(&mut self, secret: Vec<u8>) -> Answer<Handle> {
        self.lend(Secret::new(secret))
    }

    fn generate(&mut self) -> Answer<Handle> {
        let secret = Secret::random(&mut self.random);
        self.lend(secret)
    }

    fn length(&mut self, key: Handle) -> Answer<u32> {
        Ok(self.keys.get(&key)?.secret.expose().len().try_into()?)
    }

    fn reveal(&mut self, key: Handle) -> Answer<Vec<u8>> {
        Ok(self.keys.get(&key)?.secret.expose().to_vec())
    }

    fn expand(&mut self, key: Handle, info: Vec<u8>) -> Answer<Handle> {
        let derived = self.keys.get(&key)?.expand(&info);
        self.lend(derived)
    }

    fn seal(&mut self, key: Handle, cipher: Cipher, plain: Vec<u8>, aad: Vec<u8>) -> Answer<Result<Vec<u8>, Fault>> {
        Ok(self.keys.get(&key)?.seal(cipher, &plain, &aad, &mut self.random))
    }

    fn open(&mut self, key: Handle, cipher: Cipher, sealed: Vec<u8>, aad: Vec<u8>) -> Answer<Result<Vec<u8>, Fault>> {
        Ok(self.keys.get(&key)?.open(cipher, sealed, &aad))
    }

    fn drop(&mut self, key: Handle) -> Answer<()> {
        self.keys.delete(key)?;
        Ok(())
    }
}

impl kms::Host for Host {
    fn run_key(&mut self) -> Answer<(Handle, kms::Wrapped)> {
        let session = self.ask(Kms::session)?;
        Ok((self.lend(session.key.clone())?, to_guest(session.wrapped.clone())))
    }

    fn wrap(&mut self, keys: Vec<Handle>) -> Answer<Vec<kms::Wrapped>> {
        let secrets = keys.iter().map(|key| Ok(self.keys.get(key)?.secret.clone())).collect::<Answer<_>>()?;
        Ok(self.ask(|kms| kms.wrap_all(secrets))?.into_iter().map(to_guest).collect())
    }

    fn unwrap(&mut self, keys: Vec<kms::Wrapped>) -> Answer<Vec<Option<Handle>>> {
        let secrets = self.ask(|kms| kms.unwrap_all(keys.into_iter().map(from_guest).collect()))?;
        secrets.into_iter().map(|secret| secret.map(|secret| self.lend(secret)).transpose()).collect()
    }
}

fn to_guest(Wrapped { ciphertext, key_id, annotations }: Wrapped) -> kms::Wrapped {
    kms::Wrapped { ciphertext, key_id, annotations: annotations.into_iter().collect() }
}

fn from_guest(kms::Wrapped { ciphertext, key_id, annotations }: kms::Wrapped) -> Wrapped {
    Wrapped { ciphertext, key_id, annotations: annotations.into_iter().collect() }
}
