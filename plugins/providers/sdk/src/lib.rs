//! Bindings for the `provider` world: implement [`Provider`] and call [`export!`].

#[doc(hidden)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "../../../wit/provider.wit",
        world: "provider",
        pub_export_macro: true,
        default_bindings_module: "::migrate_provider::bindings",
    });
}

pub use bindings::etcd_migrate::plugin::crypto::{Cipher, Fault, Key, random};
pub use bindings::etcd_migrate::plugin::kms;
pub use bindings::export;
pub use bindings::exports::etcd_migrate::plugin::envelope::{Freshness, Guest as Provider, Opened, Settings, Value};

/// A format that is a prefix and one cipher's output under the configured key. Implementing it gives a [`Provider`].
pub trait StaticKey {
    const NAME: &str;
    const CIPHER: Cipher;
}

/// The API server binds a value to its etcd key wherever the cipher allows.
fn associated_data(cipher: Cipher, value: &Value) -> &[u8] {
    if cipher == Cipher::AesGcm { &value.path } else { &[] }
}

/// `header`, then the value sealed under `key`.
pub fn seal(header: &[u8], key: &Key, cipher: Cipher, value: &Value) -> Result<Vec<u8>, Fault> {
    Ok([header, &key.seal(cipher, &value.data, associated_data(cipher, value))?].concat())
}

/// Opens `sealed`, which is the end of the value.
pub fn open(sealed: &[u8], key: &Key, cipher: Cipher, value: &Value, freshness: Freshness) -> Result<Opened, Fault> {
    let plaintext = key.open(cipher, sealed, associated_data(cipher, value))?;
    Ok(Opened { plaintext, authenticated: cipher != Cipher::AesCbc, freshness })
}

impl<T: StaticKey> Provider for T {
    fn prefix(settings: Settings) -> String {
        format!("k8s:enc:{}:v1:{}:", T::NAME, settings.name)
    }

    fn seal(mut settings: Settings, batch: Vec<Value>) -> Result<Vec<Vec<u8>>, Fault> {
        let key = settings.key.take().ok_or(Fault::Unsupported)?;
        let prefix = T::prefix(settings);
        batch.into_iter().map(|value| seal(prefix.as_bytes(), &key, T::CIPHER, &value)).collect()
    }

    fn open(settings: Settings, batch: Vec<Value>) -> Vec<Result<Opened, Fault>> {
        let key = || settings.key.as_ref().ok_or(Fault::Unsupported);
        batch.into_iter().map(|value| open(&value.data, key()?, T::CIPHER, &value, Freshness::Current)).collect()
    }
}
