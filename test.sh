#!/usr/bin/env bash
# Installs what is missing, builds exo, and runs every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
. .ci/environment

# The dashboard's tests drive Chromium.
if [ -z "${EXO_TEST_BROWSER:-}$(type -P chromium chromium-browser google-chrome || true)" ]; then
    if [ -f /etc/debian_version ] && [ "$(id -u)" = 0 ] && ! grep -qi ubuntu /etc/os-release; then
        apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium
    else
        playwright install --only-shell chromium
    fi
fi

pytest "$@"
cargo test --release --workspace --tests
