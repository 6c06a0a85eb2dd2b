//! Finds strings in a stream of characters, holding back whatever may be the start of one.

pub struct Scanner {
    patterns: Vec<Pattern>,
    held: String,
}

/// A Knuth-Morris-Pratt matcher, so that a character costs the same however long the pattern is.
struct Pattern {
    text: String,
    /// `borders[i]` is the length of the longest proper prefix of `text[..=i]` that also ends it.
    borders: Vec<usize>,
    matched: usize,
}

impl Pattern {
    fn new(text: &str) -> Self {
        let mut pattern = Self { text: text.to_owned(), borders: vec![0], matched: 0 };
        for byte in text.bytes().skip(1) {
            pattern.advance(byte);
            pattern.borders.push(pattern.matched);
        }
        pattern.matched = 0;
        pattern
    }

    fn advance(&mut self, byte: u8) {
        let text = self.text.as_bytes();
        while self.matched > 0 && text[self.matched] != byte {
            self.matched = self.borders[self.matched - 1];
        }
        self.matched += usize::from(text[self.matched] == byte);
    }
}

impl Scanner {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let patterns = patterns.into_iter().filter(|text| !text.as_ref().is_empty());
        let patterns = patterns.map(|text| Pattern::new(text.as_ref())).collect();
        Self { patterns, held: String::new() }
    }

    /// Moves text that can be part of no pattern to `released`. Returns the pattern that this
    /// character completes, the longest if several, and drops its text.
    pub fn push(&mut self, character: char, released: &mut String) -> Option<&str> {
        let start = self.held.len();
        self.held.push(character);
        for pattern in &mut self.patterns {
            self.held[start..].bytes().for_each(|byte| pattern.advance(byte));
        }
        let patterns = self.patterns.iter().enumerate();
        let complete = patterns.filter(|(_, pattern)| pattern.matched == pattern.text.len());
        let found = complete.max_by_key(|(_, pattern)| pattern.matched);
        let kept = match found {
            Some((_, pattern)) => pattern.matched,
            None => self.patterns.iter().map(|pattern| pattern.matched).max().unwrap_or(0),
        };
        released.push_str(self.held.drain(..self.held.len() - kept).as_str());
        let (index, _) = found?;
        self.take_held();
        Some(&self.patterns[index].text)
    }

    /// Gives up on the patterns that have begun, and returns their text.
    pub fn take_held(&mut self) -> String {
        self.patterns.iter_mut().for_each(|pattern| pattern.matched = 0);
        std::mem::take(&mut self.held)
    }
}
