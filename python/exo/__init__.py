"""exo's command line and HTTP API, over the Rust core in `exo_rs`."""
