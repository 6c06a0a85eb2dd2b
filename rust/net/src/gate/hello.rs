//! The first exchange on every connection between nodes.
//!
//! Both ends send a hello at once, and each judges the other's, so both know why they part.
//! With a cluster key, each then proves that it holds it. That ties the hellos to the key,
//! which is all that a probe needs. A session is protected by the TLS handshake that follows.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::context::{Identity, Incarnation};
use crate::event::Refusal;
use crate::key::ClusterKey;

const MAGIC: [u8; 4] = *b"exo:";
const MAX_HELLO_BYTES: u16 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    Answer,
    Join,
    /// Meant for this node only; an address may lead to another.
    Probe(Incarnation),
}

impl Purpose {
    fn is_misdirected(self, receiver: &Identity) -> bool {
        matches!(self, Self::Probe(target) if target != receiver.incarnation)
    }
}

#[derive(Serialize, Deserialize)]
struct Hello {
    exo: Identity,
    purpose: Purpose,
    keyed: bool,
    nonce: [u64; 2],
}

/// The part of a hello that every protocol version can read.
#[derive(Deserialize)]
struct Introduction {
    exo: Identity,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum HandshakeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("what answers there is not an exo node's peer port")]
    NotExo,
    #[error("that is this node")]
    Myself,
    #[error("another node answers there")]
    WrongNode,
    #[error("{1}")]
    Refused(Identity, Refusal),
}

pub(crate) async fn exchange(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    me: &Identity,
    key: Option<&ClusterKey>,
    purpose: Purpose,
) -> Result<(Identity, Purpose), HandshakeError> {
    let hello = Hello { exo: me.clone(), purpose, keyed: key.is_some(), nonce: rand::random() };
    let ours = serde_json::to_vec(&hello).expect("hellos are plain data");
    write_hello(socket, &ours).await?;
    let theirs = read_hello(socket).await?;

    let Ok(Introduction { exo: peer }) = serde_json::from_slice(&theirs) else {
        return Err(HandshakeError::NotExo);
    };
    if !peer.is_well_formed() {
        return Err(HandshakeError::NotExo);
    }
    // Another protocol version's hello may not parse, and is refused for its version below.
    let hello = serde_json::from_slice::<Hello>(&theirs).ok();
    let seeks_other_node = hello.as_ref().is_some_and(|hello| hello.purpose.is_misdirected(me));
    if seeks_other_node || purpose.is_misdirected(&peer) {
        return Err(HandshakeError::WrongNode);
    }
    if peer.incarnation == me.incarnation {
        return Err(HandshakeError::Myself);
    }
    if let Some(reason) = me.refusal_of(&peer) {
        return Err(HandshakeError::Refused(peer, reason));
    }
    let hello = hello.ok_or(HandshakeError::NotExo)?;
    match (key, hello.keyed) {
        (None, false) => {}
        (None, true) => return Err(HandshakeError::Refused(peer, Refusal::KeyRequired)),
        (Some(_), false) => return Err(HandshakeError::Refused(peer, Refusal::KeyMissing)),
        (Some(key), true) => {
            socket.write_all(key.proof(&ours, &theirs).as_bytes()).await?;
            let mut proof = [0; blake3::OUT_LEN];
            socket.read_exact(&mut proof).await?;
            if key.proof(&theirs, &ours) != proof {
                return Err(HandshakeError::Refused(peer, Refusal::KeyDiffers));
            }
        }
    }
    Ok((peer, hello.purpose))
}

async fn write_hello(socket: &mut (impl AsyncWrite + Unpin), hello: &[u8]) -> io::Result<()> {
    assert!(
        hello.len() <= usize::from(MAX_HELLO_BYTES),
        "`NetConfig::check` bounds the names in it"
    );
    let length = (hello.len() as u16).to_be_bytes();
    socket.write_all(&[&MAGIC[..], &length, hello].concat()).await
}

async fn read_hello(socket: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, HandshakeError> {
    let mut magic = [0; MAGIC.len()];
    socket.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Err(HandshakeError::NotExo);
    }
    let length = socket.read_u16().await?;
    if length > MAX_HELLO_BYTES {
        return Err(HandshakeError::NotExo);
    }
    let mut hello = vec![0; length.into()];
    socket.read_exact(&mut hello).await?;
    Ok(hello)
}
