//! `k8s:enc:secretbox:v1:KEYNAME:`, then nonce(24), tag(16) and ciphertext.

use migrate_provider::{Cipher, StaticKey, export};

struct Secretbox;

impl StaticKey for Secretbox {
    const NAME: &str = "secretbox";
    const CIPHER: Cipher = Cipher::Secretbox;
}

export!(Secretbox);
