//! The primitives that the host lends to providers, behind a key that is zeroed when dropped.

use std::sync::{Arc, OnceLock};

use aes::cipher::block_padding::Pkcs7;
use aes::cipher::consts::{U12, U16};
use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};
use aes::{Aes128, Aes192, Aes256};
use aes_gcm::aead::{AeadInOut, KeyInit};
use crypto_secretbox::XSalsa20Poly1305;
use crypto_secretbox::aead::{AeadInPlace as _, KeyInit as _};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{aead, hmac};
use zeroize::{Zeroize, Zeroizing};

use super::{Cipher, Fault};

const TAG: usize = 16;
const BLOCK: usize = 16;
const GCM_NONCE: usize = 12;
const SECRETBOX_NONCE: usize = 24;

/// Key material, shared without copies.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<Zeroizing<Vec<u8>>>);

impl Secret {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Zeroizing::new(bytes)))
    }

    pub fn random(random: &mut Random) -> Self {
        Self::new(random.bytes(32))
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

/// The system's randomness, fetched a page at a time: a system call for each nonce costs as much as the cipher.
#[derive(Default)]
pub struct Random(Zeroizing<Vec<u8>>);

impl Random {
    pub fn append(&mut self, length: usize, out: &mut Vec<u8>) {
        if self.0.len() < length {
            self.0.resize(length.max(4096), 0);
            SystemRandom::new().fill(&mut self.0).expect("the system has a source of randomness");
        }
        let rest = self.0.len() - length;
        out.extend_from_slice(&self.0[rest..]);
        self.0[rest..].zeroize();
        self.0.truncate(rest);
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length);
        self.append(length, &mut bytes);
        bytes
    }
}

/// A secret with the schedules that have been derived from it so far.
pub struct Key {
    pub secret: Secret,
    gcm: OnceLock<Option<Gcm>>,
    hmac: OnceLock<hmac::Key>,
}

enum Gcm {
    /// More than twice as fast as the other, but has no 192-bit keys.
    Ring(Box<aead::LessSafeKey>),
    Aes192(Box<aes_gcm::AesGcm<Aes192, U12>>),
}

impl Gcm {
    fn new(secret: &[u8]) -> Option<Self> {
        match secret.len() {
            24 => Some(Self::Aes192(Box::new(KeyInit::new_from_slice(secret).ok()?))),
            _ => Some(Self::Ring(Box::new(ring_key(secret)?))),
        }
    }
}

fn ring_key(secret: &[u8]) -> Option<aead::LessSafeKey> {
    let algorithm = if secret.len() == 16 { &aead::AES_128_GCM } else { &aead::AES_256_GCM };
    aead::UnboundKey::new(algorithm, secret).ok().map(aead::LessSafeKey::new)
}

impl Drop for Key {
    /// ring does not wipe its schedules, so they are overwritten with those of an all-zero key.
    fn drop(&mut self) {
        static BLANK: OnceLock<(aead::LessSafeKey, hmac::Key)> = OnceLock::new();
        let blank =
            BLANK.get_or_init(|| (ring_key(&[0; 32]).expect("a valid length"), hmac::Key::new(hmac::HMAC_SHA256, &[])));
        if let Some(Some(Gcm::Ring(schedule))) = self.gcm.get_mut() {
            **schedule = blank.0.clone();
            std::hint::black_box(&**schedule);
        }
        if let Some(schedule) = self.hmac.get_mut() {
            *schedule = blank.1.clone();
            std::hint::black_box(schedule);
        }
    }
}

impl Key {
    pub fn new(secret: Secret) -> Self {
        Self { secret, gcm: OnceLock::new(), hmac: OnceLock::new() }
    }

    /// HKDF-SHA256 without the extract step. For one block of output that is a single HMAC.
    pub fn expand(&self, info: &[u8]) -> Secret {
        let key = self.hmac.get_or_init(|| hmac::Key::new(hmac::HMAC_SHA256, self.secret.expose()));
        let mut mac = hmac::Context::with_key(key);
        mac.update(info);
        mac.update(&[1]);
        Secret::new(mac.sign().as_ref().to_vec())
    }

    fn gcm(&self) -> Result<&Gcm, Fault> {
        self.gcm.get_or_init(|| Gcm::new(self.secret.expose())).as_ref().ok_or(Fault::Unsupported)
    }

    fn secretbox(&self) -> Result<XSalsa20Poly1305, Fault> {
        XSalsa20Poly1305::new_from_slice(self.secret.expose()).or(Err(Fault::Unsupported))
    }

    pub fn seal(&self, cipher: Cipher, plaintext: &[u8], aad: &[u8], random: &mut Random) -> Result<Vec<u8>, Fault> {
        check_aad(cipher, aad)?;
        let mut sealed = Vec::with_capacity(SECRETBOX_NONCE + plaintext.len() + TAG);
        match cipher {
            Cipher::AesGcm => {
                random.append(GCM_NONCE, &mut sealed);
                sealed.extend_from_slice(plaintext);
                let (&mut nonce, body) = sealed.split_first_chunk_mut::<GCM_NONCE>().expect("just written");
                match self.gcm()? {
                    Gcm::Ring(key) => {
                        let nonce = aead::Nonce::assume_unique_for_key(nonce);
                        let tag = key.seal_in_place_separate_tag(nonce, aead::Aad::from(aad), body);
                        sealed.extend_from_slice(tag.or(Err(Fault::Unsupported))?.as_ref());
                    }
                    Gcm::Aes192(key) => {
                        let tag = key.encrypt_inout_detached(&nonce.into(), aad, body.into());
                        sealed.extend_from_slice(&tag.or(Err(Fault::Unsupported))?);
                    }
                }
            }
            Cipher::AesCbc => {
                random.append(BLOCK, &mut sealed);
                sealed.resize(BLOCK + (plaintext.len() / BLOCK + 1) * BLOCK, 0);
                let (iv, body) = sealed.split_at_mut(BLOCK);
                let encrypt = match self.secret.expose().len() {
                    16 => cbc_encrypt::<Aes128>,
                    24 => cbc_encrypt::<Aes192>,
                    _ => cbc_encrypt::<Aes256>,
                };
                encrypt(self.secret.expose(), iv, plaintext, body)?;
            }
            Cipher::Secretbox => {
                random.append(SECRETBOX_NONCE, &mut sealed);
                sealed.extend_from_slice(&[0; TAG]);
                sealed.extend_from_slice(plaintext);
                let (head, body) = sealed.split_at_mut(SECRETBOX_NONCE + TAG);
                let (nonce, tag) = head.split_at_mut(SECRETBOX_NONCE);
                let computed = self.secretbox()?.encrypt_in_place_detached((&*nonce).into(), &[], body);
                tag.copy_from_slice(&computed.or(Err(Fault::Unsupported))?);
            }
        }
        Ok(sealed)
    }

    /// Decrypts in the buffer that it is given.
    pub fn open(&self, cipher: Cipher, mut sealed: Vec<u8>, aad: &[u8]) -> Result<Vec<u8>, Fault> {
        check_aad(cipher, aad)?;
        let plaintext = match cipher {
            Cipher::AesGcm => {
                let end = sealed.len().checked_sub(TAG).filter(|end| *end >= GCM_NONCE).ok_or(Fault::Malformed)?;
                let nonce = *sealed.first_chunk::<GCM_NONCE>().expect("just checked");
                match self.gcm()? {
                    Gcm::Ring(key) => {
                        let nonce = aead::Nonce::assume_unique_for_key(nonce);
                        let opened = key.open_within(nonce, aead::Aad::from(aad), &mut sealed, GCM_NONCE..);
                        0..opened.or(Err(Fault::WrongKey))?.len()
                    }
                    Gcm::Aes192(key) => {
                        let (body, &mut tag) = sealed[GCM_NONCE..].split_last_chunk_mut::<TAG>().expect("just checked");
                        let opened = key.decrypt_inout_detached(&nonce.into(), aad, body.into(), &tag.into());
                        opened.or(Err(Fault::WrongKey))?;
                        GCM_NONCE..end
                    }
                }
            }
            Cipher::AesCbc => {
                if sealed.len() < 2 * BLOCK || !sealed.len().is_multiple_of(BLOCK) {
                    return Err(Fault::Malformed);
                }
                let (iv, body) = sealed.split_at_mut(BLOCK);
                let decrypt = match self.secret.expose().len() {
                    16 => cbc_decrypt::<Aes128>,
                    24 => cbc_decrypt::<Aes192>,
                    _ => cbc_decrypt::<Aes256>,
                };
                BLOCK..BLOCK + decrypt(self.secret.expose(), iv, body)?
            }
            Cipher::Secretbox => {
                let (head, body) = sealed.split_at_mut_checked(SECRETBOX_NONCE + TAG).ok_or(Fault::Malformed)?;
                let (nonce, tag) = head.split_at(SECRETBOX_NONCE);
                let opened = self.secretbox()?.decrypt_in_place_detached(nonce.into(), &[], body, tag.into());
                opened.or(Err(Fault::WrongKey))?;
                SECRETBOX_NONCE + TAG..sealed.len()
            }
        };
        sealed.truncate(plaintext.end);
        sealed.drain(..plaintext.start);
        Ok(sealed)
    }
}

/// A provider that passes associated data must not be left to believe that a cipher without it has bound it.
fn check_aad(cipher: Cipher, aad: &[u8]) -> Result<(), Fault> {
    if cipher == Cipher::AesGcm || aad.is_empty() { Ok(()) } else { Err(Fault::Unsupported) }
}

fn cbc_encrypt<C>(key: &[u8], iv: &[u8], plaintext: &[u8], out: &mut [u8]) -> Result<(), Fault>
where
    C: BlockCipherEncrypt<BlockSize = U16> + KeyInit,
{
    let mode = cbc::Encryptor::<C>::new_from_slices(key, iv).or(Err(Fault::Unsupported))?;
    mode.encrypt_padded_b2b::<Pkcs7>(plaintext, out).expect("room for the padding");
    Ok(())
}

/// Gives the length of the plaintext.
fn cbc_decrypt<C>(key: &[u8], iv: &[u8], body: &mut [u8]) -> Result<usize, Fault>
where
    C: BlockCipherDecrypt<BlockSize = U16> + KeyInit,
{
    let mode = cbc::Decryptor::<C>::new_from_slices(key, iv).or(Err(Fault::Unsupported))?;
    mode.decrypt_padded::<Pkcs7>(body).map(<[u8]>::len).or(Err(Fault::WrongKey))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cipher_round_trips_and_the_authenticated_ones_notice_any_change() {
        let mut random = Random::default();
        let aes = [16, 24, 32].into_iter().flat_map(|size| [(Cipher::AesGcm, size), (Cipher::AesCbc, size)]);
        for (cipher, size) in aes.chain([(Cipher::Secretbox, 32)]) {
            let key = Key::new(Secret::new(random.bytes(size)));
            for length in [0, 1, 15, 16, 33] {
                let plaintext = random.bytes(length);
                let sealed = key.seal(cipher, &plaintext, b"", &mut random).unwrap();
                assert_ne!(sealed, key.seal(cipher, &plaintext, b"", &mut random).unwrap());
                assert_eq!(key.open(cipher, sealed.clone(), b""), Ok(plaintext));
                for at in 0..sealed.len() {
                    let mut changed = sealed.clone();
                    changed[at] ^= 1;
                    let outcomes = [key.open(cipher, changed, b""), key.open(cipher, sealed[..at].to_vec(), b"")];
                    assert!(cipher == Cipher::AesCbc || outcomes.iter().all(Result::is_err));
                }
            }
        }
    }

    #[test]
    fn randomness_does_not_repeat_across_refills() {
        let mut random = Random::default();
        let nonces: std::collections::HashSet<_> = (0..2000).map(|_| random.bytes(GCM_NONCE)).collect();
        assert_eq!(nonces.len(), 2000);
    }
}
