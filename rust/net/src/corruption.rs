//! Inputs for the property tests of this crate's parsers: valid bytes, damaged in a few places.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::context::{Identity, Incarnation};

/// What makes JSON mean something else without ceasing to be JSON, and what breaks it.
const SPLINTERS: [&str; 10] =
    ["-", "9999999999999999999999", "1e400", ".5", "null", "\"", "\\ud800", "[[[[", "}", ","];

#[derive(Clone, Debug)]
pub(crate) enum Damage {
    Overwrite(Index, u8),
    Insert(Index, &'static str),
    Remove(Index),
    Truncate(Index),
}

pub(crate) fn damages() -> impl Strategy<Value = Vec<Damage>> {
    let damage = prop_oneof![
        3 => any::<(Index, u8)>().prop_map(|(at, byte)| Damage::Overwrite(at, byte)),
        3 => (any::<Index>(), select(&SPLINTERS[..])).prop_map(|(at, it)| Damage::Insert(at, it)),
        3 => any::<Index>().prop_map(Damage::Remove),
        1 => any::<Index>().prop_map(Damage::Truncate),
    ];
    prop::collection::vec(damage, 1..4)
}

pub(crate) fn damaged(mut bytes: Vec<u8>, damages: &[Damage]) -> Vec<u8> {
    for damage in damages {
        let length = bytes.len();
        match damage {
            _ if length == 0 => {}
            Damage::Overwrite(at, byte) => bytes[at.index(length)] = *byte,
            Damage::Insert(at, text) => {
                let at = at.index(length);
                bytes.splice(at..at, text.bytes());
            }
            Damage::Remove(at) => _ = bytes.remove(at.index(length)),
            Damage::Truncate(at) => bytes.truncate(at.index(length)),
        }
    }
    bytes
}

/// Well formed. Control characters are what JSON makes longest.
pub(crate) fn identities() -> impl Strategy<Value = Identity> {
    let name = || prop_oneof!["[ab]", "\\PC{1,60}", "\\x01{255}"];
    (1..4u32, name(), name(), any::<u64>()).prop_map(|(protocol, namespace, node, incarnation)| {
        Identity { protocol, namespace, node, incarnation: Incarnation(incarnation) }
    })
}
