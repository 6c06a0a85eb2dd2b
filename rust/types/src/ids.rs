//! Identifiers. All are cheap to clone; the caller supplies any randomness.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! text_like {
    ($Id:ident) => {
        impl $Id {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $Id {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $Id {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }

        impl fmt::Debug for $Id {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, formatter)
            }
        }
    };
}

macro_rules! opaque_ids {
    ($($(#[$doc:meta])* $Id:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $Id(Arc<str>);

        text_like!($Id);

        impl $Id {
            /// The version 4 UUID made from these random bits.
            pub fn from_random(bits: u128) -> Self {
                uuid4(bits).into()
            }
        }

        impl From<&str> for $Id {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<String> for $Id {
            fn from(text: String) -> Self {
                Self(text.into())
            }
        }
    )*};
}

opaque_ids! {
    /// A real node's id is its zenoh id: up to 32 lowercase hex digits, with no leading zero.
    NodeId,
    /// Survives re-placement and restarts.
    InstanceId,
    /// One rank of one placement of an instance.
    RunnerId,
    TaskId,
    CommandId,
    EventId,
    LinkId,
}

fn uuid4(bits: u128) -> String {
    const FIXED: u128 = 0xf << 76 | 0b11 << 62;
    const VERSION_AND_VARIANT: u128 = 4 << 76 | 0b10 << 62;
    let hex = format!("{:032x}", bits & !FIXED | VERSION_AND_VARIANT);
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// The Hub's limit on an owner or a repository name.
const MAX_PART_BYTES: usize = 96;
/// A folder's name may have 255 bytes, and a card's file adds to it.
const MAX_FOLDER_BYTES: usize = 240;

/// `OWNER/NAME` or `NAME`, by the Hub's rules, and then perhaps `@REVISION` or
/// `@REVISION/SUBFOLDER`, as in the Hub's `hf://` paths. With an owner, a last `:TAG` chooses among
/// a repository's GGUF files. It is safe in a URL, and its folder name is always one ordinary path
/// component that no other id shares.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ModelId(Arc<str>);

text_like!(ModelId);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{id:?} is not a model id (OWNER/NAME): {reason}")]
pub struct InvalidModelId {
    id: String,
    reason: &'static str,
}

impl ModelId {
    pub fn new(id: &str) -> Result<Self, InvalidModelId> {
        let (path, tag) = split(id, ':');
        let (repo, place) = split(path, '@');
        let fault = if repo.matches('/').count() > 1 {
            Some("it has more than one '/'; a subfolder is written OWNER/NAME@main/SUBFOLDER")
        } else if tag.is_some() && !repo.contains('/') {
            Some("a tag needs an owner, as in OWNER/NAME:Q4_K_M")
        } else {
            let halves = [repo].into_iter().chain(place);
            let mut parts = halves.flat_map(|half| half.split('/')).chain(tag);
            let is_too_long = id.len() + id.matches('/').count() > MAX_FOLDER_BYTES;
            parts.find_map(fault_in_part).or(is_too_long.then_some("it is too long"))
        };
        match fault {
            None => Ok(Self(id.into())),
            Some(reason) => {
                Err(InvalidModelId { id: id.chars().take(2 * MAX_PART_BYTES).collect(), reason })
            }
        }
    }

    /// The inverse of [`Self::folder_name`].
    pub fn from_folder_name(folder: &str) -> Result<Self, InvalidModelId> {
        if folder.contains(':') {
            let id = folder.chars().take(2 * MAX_PART_BYTES).collect();
            return Err(InvalidModelId { id, reason: "a folder has '+' before its tag" });
        }
        Self::new(&folder.replace("--", "/").replace('+', ":"))
    }

    /// `OWNER--NAME`, or `OWNER--NAME+TAG`, since not every file system takes a colon.
    pub fn folder_name(&self) -> String {
        self.0.replace('/', "--").replace(':', "+")
    }

    /// What follows the first slash.
    pub fn name(&self) -> &str {
        self.repo().find('/').map_or(&self.0, |slash| &self.0[slash + 1..])
    }

    /// The Hub's id of the repository.
    pub fn repo(&self) -> &str {
        split(self.path(), '@').0
    }

    /// A branch, a tag or a commit, if the id names one.
    pub fn revision(&self) -> Option<&str> {
        self.path().split_once('@')?.1.split('/').next()
    }

    /// Where in the repository the model is, if not at its top.
    pub fn subfolder(&self) -> Option<&str> {
        Some(self.path().split_once('@')?.1.split_once('/')?.1)
    }

    /// Which of the GGUF files there it is.
    pub fn tag(&self) -> Option<&str> {
        split(&self.0, ':').1
    }

    pub fn without_tag(&self) -> Self {
        Self(self.path().into())
    }

    fn path(&self) -> &str {
        split(&self.0, ':').0
    }
}

fn split(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(start, rest)| (start, Some(rest)))
}

fn fault_in_part(part: &str) -> Option<&'static str> {
    if part.is_empty() || part.len() > MAX_PART_BYTES {
        Some("each part must have 1 to 96 characters")
    } else if !part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        Some("only letters, digits, '.', '_' and '-' are allowed")
    } else if part.starts_with(['.', '-']) || part.ends_with(['.', '-']) {
        Some("a part cannot start or end with '.' or '-'")
    } else if part.contains("..") || part.contains("--") {
        Some("'..' and '--' are not allowed")
    } else {
        None
    }
}

impl FromStr for ModelId {
    type Err = InvalidModelId;

    fn from_str(id: &str) -> Result<Self, InvalidModelId> {
        Self::new(id)
    }
}

impl TryFrom<String> for ModelId {
    type Error = InvalidModelId;

    fn try_from(id: String) -> Result<Self, InvalidModelId> {
        Self::new(&id)
    }
}
