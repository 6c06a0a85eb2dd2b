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

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::PROTOCOL_VERSION;
    use crate::corruption::{damaged, damages, identities};

    fn me() -> Identity {
        let (namespace, node) = ("a".to_owned(), "me".to_owned());
        Identity { protocol: PROTOCOL_VERSION, namespace, node, incarnation: Incarnation(1) }
    }

    fn hello_of(peer: &Identity) -> Vec<u8> {
        let hello =
            Hello { exo: peer.clone(), purpose: Purpose::Join, keyed: false, nonce: [0; 2] };
        serde_json::to_vec(&hello).unwrap()
    }

    fn framed(hello: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        write_hello(&mut bytes, hello).now_or_never().unwrap().unwrap();
        bytes
    }

    /// What this node makes of a peer that sends these bytes and hangs up.
    fn answer(bytes: &[u8]) -> Result<Identity, HandshakeError> {
        let mut socket = tokio::io::join(bytes, tokio::io::sink());
        let outcome = exchange(&mut socket, &me(), None, Purpose::Answer).now_or_never();
        outcome.expect("it waits for nothing else").map(|(peer, _)| peer)
    }

    #[test]
    fn a_refusal_for_the_protocol_says_which_node_to_upgrade() {
        for (protocol, whom) in [(1, "that node"), (PROTOCOL_VERSION + 1, "this node")] {
            let peer = Identity { protocol, incarnation: Incarnation(2), ..me() };
            let refusal = answer(&framed(&hello_of(&peer))).unwrap_err().to_string();
            assert!(refusal.ends_with(&format!("; upgrade exo on {whom}")), "{refusal}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn a_hello_is_accepted_or_refused_for_what_differs(peer in identities()) {
            let is_alike = peer.namespace == "a" && peer.protocol == PROTOCOL_VERSION;
            match answer(&framed(&hello_of(&peer))) {
                Ok(read) => prop_assert!(is_alike && read == peer),
                Err(HandshakeError::Refused(read, _)) => prop_assert!(!is_alike && read == peer),
                Err(other) => prop_assert!(false, "{other}"),
            }
        }

        #[test]
        fn a_damaged_hello_never_admits_a_stranger(damages in damages(), in_frame: bool) {
            let hello = hello_of(&Identity { incarnation: Incarnation(22), ..me() });
            let bytes = match in_frame {
                true => damaged(framed(&hello), &damages),
                false => framed(&damaged(hello, &damages)),
            };
            if let Ok(peer) = answer(&bytes) {
                prop_assert_eq!((peer.namespace.as_str(), peer.protocol), ("a", PROTOCOL_VERSION));
                prop_assert_ne!(peer.incarnation, me().incarnation);
            }
        }
    }
}
