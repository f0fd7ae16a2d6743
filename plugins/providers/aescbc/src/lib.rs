//! `k8s:enc:aescbc:v1:KEYNAME:`, then iv(16) and the padded ciphertext. Nothing authenticates it.

use migrate_provider::{Cipher, StaticKey, export};

struct AesCbc;

impl StaticKey for AesCbc {
    const NAME: &str = "aescbc";
    const CIPHER: Cipher = Cipher::AesCbc;
}

export!(AesCbc);
