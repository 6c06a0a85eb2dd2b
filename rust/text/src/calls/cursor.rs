//! A position in text, with the steps that the call parsers are made of.

use serde_json::Value;

pub struct Cursor<'a> {
    rest: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text }
    }

    pub fn rest(&self) -> &'a str {
        self.rest
    }

    pub fn is_done(&self) -> bool {
        self.rest.trim_start().is_empty()
    }

    /// Whether `marker` comes next, after any white space.
    pub fn sees(&self, marker: &str) -> bool {
        self.rest.trim_start().starts_with(marker)
    }

    /// Steps over white space and `marker`, if that comes next.
    pub fn eat(&mut self, marker: &str) -> bool {
        self.expect(marker).is_some()
    }

    pub fn expect(&mut self, marker: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(marker)?;
        Some(())
    }

    /// The text before `marker`, stepping over both.
    pub fn until(&mut self, marker: &str) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(marker)?;
        self.rest = rest;
        Some(text)
    }

    /// As `until`, for text that may itself contain `marker`: the real one is followed by one of
    /// `next`, or by nothing.
    pub fn until_before(&mut self, marker: &str, next: &[&str]) -> Option<&'a str> {
        let (end, _) = self.rest.match_indices(marker).find(|(end, _)| {
            let after = Cursor::new(&self.rest[end + marker.len()..]);
            after.is_done() || next.iter().any(|next| after.sees(next))
        })?;
        let text = &self.rest[..end];
        self.rest = &self.rest[end + marker.len()..];
        Some(text)
    }

    /// The trimmed text up to the first of `ends`, which stays next.
    pub fn word(&mut self, ends: &[char]) -> &'a str {
        let (word, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        word.trim()
    }

    pub fn json_string(&mut self) -> Option<String> {
        let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter();
        let string = strings.next()?.ok()?;
        self.rest = &self.rest[strings.byte_offset()..];
        Some(string)
    }

    /// A JSON object or array. Models put real line breaks in strings, so those are accepted.
    pub fn json(&mut self) -> Option<Value> {
        let text = self.rest.trim_start();
        if !text.starts_with(['{', '[']) {
            return None;
        }
        let mut strict = String::new();
        let mut depth = 0usize;
        let mut quoting = Quoting::default();
        for (at, character) in text.char_indices() {
            let quoted = quoting.push(character);
            match character {
                '\0'..' ' if quoted => strict.push_str(&format!("\\u{:04x}", character as u32)),
                _ => strict.push(character),
            }
            match character {
                '{' | '[' if !quoted => depth += 1,
                '}' | ']' if !quoted => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                self.rest = &text[at + 1..];
                return serde_json::from_str(&strict).ok();
            }
        }
        None
    }
}

/// Follows JSON text in and out of its strings.
#[derive(Default)]
pub struct Quoting {
    quoted: bool,
    escaped: bool,
}

impl Quoting {
    /// Returns whether the text is inside a string after this character.
    pub fn push(&mut self, character: char) -> bool {
        match character {
            _ if self.escaped => self.escaped = false,
            '\\' if self.quoted => self.escaped = true,
            '"' => self.quoted = !self.quoted,
            _ => {}
        }
        self.quoted
    }
}
