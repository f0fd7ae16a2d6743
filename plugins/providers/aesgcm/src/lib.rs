//! `k8s:enc:aesgcm:v1:KEYNAME:`, then nonce(12), ciphertext and tag(16), bound to the etcd key.

use migrate_provider::{Cipher, StaticKey, export};

struct AesGcm;

impl StaticKey for AesGcm {
    const NAME: &str = "aesgcm";
    const CIPHER: Cipher = Cipher::AesGcm;
}

export!(AesGcm);
