//! Throw-away certificates.

use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};

/// A CA, and one certificate that serves for servers, peers and clients on 127.0.0.1.
#[derive(Clone)]
pub struct Pki {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Pki {
    pub fn create(dir: &Path) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test CA");
        let authority_key = KeyPair::generate().unwrap();
        let mut leaf = CertificateParams::new(["127.0.0.1".into(), "localhost".into()]).unwrap();
        leaf.distinguished_name.push(DnType::CommonName, "root");
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate().unwrap();

        let pki = Self { ca: dir.join("ca.crt"), cert: dir.join("etcd.crt"), key: dir.join("etcd.key") };
        std::fs::write(&pki.ca, authority.self_signed(&authority_key).unwrap().pem()).unwrap();
        let cert = leaf.signed_by(&key, &Issuer::new(authority, authority_key)).unwrap();
        std::fs::write(&pki.cert, cert.pem()).unwrap();
        std::fs::write(&pki.key, key.serialize_pem()).unwrap();
        pki
    }
}
