//! Keys and patterns, which are zenoh's key expressions.

use zenoh::key_expr::{OwnedKeyExpr, keyexpr};

use crate::error::{Error, Result, check_size};

pub(crate) const MAX_KEY_BYTES: usize = 1024;

/// Accepts the keys of last values and storage: segments joined by `/`, with no wildcard.
pub fn check_key(key: &str) -> Result<()> {
    check_size("the key", key.len(), MAX_KEY_BYTES)?;
    if key.contains('*') {
        let problem = format!("{key:?} is a pattern, and this operation only supports fixed keys");
        return Err(Error::Invalid(problem));
    }
    keyexpr::new(key).map(drop).map_err(|_| malformed(key))
}

fn malformed(text: &str) -> Error {
    Error::Invalid(format!(
        "{text:?} is not a valid key: use non-empty segments joined by '/', without '#', '?' or \
         '$'; in a pattern '*' and '**' stand for whole segments"
    ))
}

/// `*` matches one segment and `**` any number. Neither matches one that starts with `@`.
pub(crate) struct Pattern(OwnedKeyExpr);

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        check_size("the pattern", text.len(), MAX_KEY_BYTES)?;
        OwnedKeyExpr::autocanonize(text.to_owned()).map(Self).map_err(|_| malformed(text))
    }

    pub fn matches(&self, key: &str) -> bool {
        keyexpr::new(key).is_ok_and(|key| self.0.intersects(key))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn wildcards_match_whole_segments() {
        let matches = |pattern, key| Pattern::new(pattern).unwrap().matches(key);
        assert!(matches("a/*/c", "a/b/c") && matches("a/**", "a/b/c") && matches("é/*", "é/ü"));
        assert!(!matches("a/*", "a/b/c") && !matches("a", "ab") && !matches("**", "@net/x"));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn a_valid_key_matches_itself_and_no_text_panics(text in "[ab/*$#?@é]{0,8}") {
            let matched = Pattern::new(&text).is_ok_and(|pattern| pattern.matches(&text));
            prop_assert!(matched || check_key(&text).is_err());
        }
    }
}
