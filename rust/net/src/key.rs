//! Everything derived from the cluster key.

use std::net::IpAddr;
use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use ring::pbkdf2;
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// Anyone who can reach a node can test guesses of its key offline, so each guess is made slow.
const STRETCH_ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
/// Nodes share nothing but the key, so the salt is fixed.
const SALT: &[u8] = b"exo cluster key 1";
/// The PKCS #8 header that precedes an Ed25519 seed (RFC 8410).
const ED25519_PKCS8_HEADER: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

pub(crate) struct ClusterKey([u8; 32]);

impl ClusterKey {
    /// Keeps a core busy for about a tenth of a second.
    pub fn stretch(key: &str) -> Result<Self> {
        if key.is_empty() {
            return Err(Error::Invalid("the cluster key is empty".to_owned()));
        }
        let mut secret = [0; 32];
        let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
        pbkdf2::derive(algorithm, STRETCH_ROUNDS, SALT, key.as_bytes(), &mut secret);
        Ok(Self(secret))
    }

    /// Shows that the sender of the greeting `from` holds the key, to the sender of `to`.
    /// The result compares in constant time.
    pub fn proof(&self, from: &[u8], to: &[u8]) -> blake3::Hash {
        let mut hasher =
            blake3::Hasher::new_keyed(&blake3::derive_key("exo gate proof 1", &self.0));
        hasher.update(blake3::hash(from).as_bytes()).update(blake3::hash(to).as_bytes()).finalize()
    }

    /// zenoh's settings for mutual TLS, for a listener that is dialled at one of `addresses`.
    ///
    /// zenoh's dialler trusts the public certificate authorities as well as ours, so the name
    /// check must stay on: they issue nothing for a loopback or private address.
    pub fn tls_settings(&self, addresses: &[IpAddr]) -> Result<Value> {
        self.issue(addresses).map_err(|error| Error::Start(format!("no certificate: {error}")))
    }

    fn issue(&self, addresses: &[IpAddr]) -> std::result::Result<Value, rcgen::Error> {
        let seed = blake3::derive_key("exo certificate authority 1", &self.0);
        let authority_key = KeyPair::try_from([&ED25519_PKCS8_HEADER[..], &seed].concat())?;
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "exo cluster");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, authority_key)?;

        // rcgen's default dates span two millennia, so a wrong clock locks nobody out.
        let names: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
        let mut member = CertificateParams::new(names)?;
        member.distinguished_name.push(DnType::CommonName, "exo node");
        let member_key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = pem("CERTIFICATE", member.signed_by(&member_key, &authority)?.der());
        let private_key = pem("PRIVATE KEY", member_key.serialized_der());
        Ok(json!({
            "enable_mtls": true,
            "verify_name_on_connect": true,
            "root_ca_certificate_base64": pem("CERTIFICATE", authority.der()),
            "listen_certificate_base64": certificate,
            "listen_private_key_base64": private_key,
            "connect_certificate_base64": certificate,
            "connect_private_key_base64": private_key,
        }))
    }
}

/// PEM text, itself in base 64 as zenoh wants it.
fn pem(label: &str, der: &[u8]) -> String {
    let body = BASE64.encode(der);
    BASE64.encode(format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n"))
}
