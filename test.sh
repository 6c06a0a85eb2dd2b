#!/usr/bin/env bash
# Installs what is missing, builds exo, and runs every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
. .ci/environment

pytest "$@"
cargo test --release --workspace --tests
