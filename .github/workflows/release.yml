name: release

# A run that is started by hand builds and tries the wheels, and attaches them to nothing.
on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          # A wheel needs the glibc that it was built on, and MLX's own needs this one's.
          - { wheel: linux-x86_64, os: ubuntu-22.04 }
          - { wheel: linux-aarch64, os: ubuntu-22.04-arm }
          - { wheel: macos-arm64, os: macos-15 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
      - run: rustup update --no-self-update stable
      - run: uv build --wheel --config-setting "build-args=--profile dist --locked"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.wheel }}
          path: dist/*.whl
          if-no-files-found: error

  # On machines that did not build the wheel, with the oldest and the newest Python.
  try:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { wheel: linux-x86_64, os: ubuntu-22.04, python: "3.11" }
          - { wheel: linux-aarch64, os: ubuntu-24.04-arm, python: "3.14" }
          - { wheel: macos-arm64, os: macos-15, python: "3.11" }
          # MLX has another wheel for this system, with RDMA.
          - { wheel: macos-arm64, os: macos-26, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.wheel }}
          path: dist
      - name: Install, self-test and answer a question
        run: uv run --no-project --with httpx python tests/installed.py dist/*.whl

  attach:
    if: github.event_name == 'release'
    needs: try
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release upload "$TAG" dist/*.whl --clobber
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.event.release.tag_name }}
