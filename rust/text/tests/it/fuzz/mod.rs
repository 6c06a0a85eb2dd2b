//! Generated input for the parsers and the grammars. `PROPTEST_CASES` makes a run longer.

mod grammars;
mod literals;
mod replies;
mod values;
