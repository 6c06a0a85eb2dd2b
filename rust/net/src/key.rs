//! Everything derived from the cluster key.
//!
//! The TLS is ours because zenoh 1.10.2's is unsound. `LinkUnicastTls` keeps one rustls stream in
//! an `UnsafeCell`, with one lock for reads and another for writes, and zenoh reads and writes on
//! different threads. That crashes the process under load
//! (<https://github.com/eclipse-zenoh/zenoh/issues/2557>). Its QUIC link would need UDP to be let
//! through between nodes, and would still leave the reasons for `gate`.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair};
use ring::pbkdf2;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::error::{Error, Result};

/// Anyone who can reach a node can test guesses of its key offline, so each guess is made slow.
const STRETCH_ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
/// Nodes share nothing but the key, so the salt is fixed.
const SALT: &[u8] = b"exo cluster key 1";
/// The PKCS #8 header that precedes an Ed25519 seed (RFC 8410).
const ED25519_PKCS8_HEADER: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];
const CERTIFICATE_NAME: &str = "exo.invalid";

#[derive(Clone)]
pub(crate) struct ClusterKey {
    secret: [u8; 32],
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl ClusterKey {
    /// Keeps a core busy for about a tenth of a second.
    pub fn stretch(key: &str) -> Result<Self> {
        if key.is_empty() {
            return Err(Error::Invalid("the cluster key is empty".to_owned()));
        }
        let mut secret = [0; 32];
        let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
        pbkdf2::derive(algorithm, STRETCH_ROUNDS, SALT, key.as_bytes(), &mut secret);
        let (client, server) = tls_configs(&secret).map_err(Error::start)?;
        Ok(Self { secret, connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    /// Shows that the sender of the hello `from` holds the key, to the sender of `to`.
    /// The result compares in constant time.
    pub fn proof(&self, from: &[u8], to: &[u8]) -> blake3::Hash {
        let both = [*blake3::hash(from).as_bytes(), *blake3::hash(to).as_bytes()];
        self.sign("exo gate proof 1", both.as_flattened())
    }

    /// What zenoh asks of whoever dials its loopback port, which other users of the machine can
    /// reach. It is good only for sessions with the same `scope`.
    pub fn password(&self, scope: &str) -> String {
        self.sign("exo zenoh password 1", scope.as_bytes()).to_string()
    }

    pub async fn connect(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(CERTIFICATE_NAME).expect("the name is well formed");
        self.connector.connect(name, socket).await.map(TlsStream::from)
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.acceptor.accept(socket).await.map(TlsStream::from)
    }

    fn sign(&self, purpose: &str, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&blake3::derive_key(purpose, &self.secret), message)
    }
}

/// Every holder of the key makes the same self-signed certificate, presents it, and trusts only it.
fn tls_configs(
    secret: &[u8; 32],
) -> std::result::Result<(ClientConfig, ServerConfig), Box<dyn std::error::Error>> {
    let seed = blake3::derive_key("exo certificate 1", secret);
    let pkcs8 = [&ED25519_PKCS8_HEADER[..], &seed].concat();
    // rcgen's default dates span two millennia, so a wrong clock locks nobody out.
    let certificate = CertificateParams::new([CERTIFICATE_NAME.to_owned()])?
        .self_signed(&KeyPair::try_from(pkcs8.as_slice())?)?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().clone())?;
    let roots = Arc::new(roots);
    let chain = vec![certificate.der().clone()];
    let private_key = PrivateKeyDer::Pkcs8(pkcs8.into());

    #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots.clone())
        .with_client_auth_cert(chain.clone(), private_key.clone_key())?;
    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, private_key)?;
    server.send_tls13_tickets = 0;
    Ok((client, server))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Whether the client and the server each completed the handshake.
    async fn handshake(client: &ClusterKey, server: &ClusterKey) -> (bool, bool) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let far = listener.accept().await.unwrap().0;
        let (near, far) = tokio::join!(client.connect(near), server.accept(far));
        (near.is_ok(), far.is_ok())
    }

    #[tokio::test]
    async fn each_end_of_tls_insists_on_the_key() {
        let [ours, again, other] =
            ["key", "key", "other"].map(|key| ClusterKey::stretch(key).unwrap());
        assert_eq!(handshake(&ours, &again).await, (true, true));
        assert_eq!(handshake(&ours, &other).await, (false, false));

        // A client that trusts the server, and shows a certificate made from another key.
        let mut config = ClientConfig::clone(ours.connector.config());
        config.client_auth_cert_resolver =
            other.connector.config().client_auth_cert_resolver.clone();
        let stranger = ClusterKey { connector: Arc::new(config).into(), ..other };
        assert!(!handshake(&stranger, &ours).await.1);
    }
}
