name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  # Pinned, since each release of clippy brings new lints.
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  linux:
    name: Linux, with the linters, CUDA in emulation and NEON
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: |
          sudo apt-get update
          sudo apt-get install --yes qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
      - run: .ci/run

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --release --locked
      - run: cargo test --locked --manifest-path crates/surefoot-candle/Cargo.toml
      - run: |
          python -m pip install "pip>=25.1"
          python -m pip install --group test .
      - run: python -m pytest -q

  installation:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # The oldest Rust and Python that Surefoot supports.
      RUSTUP_TOOLCHAIN: 1.94.0
    steps:
      - uses: actions/checkout@v5
        with:
          # Cargo cannot fetch from a shallow repository.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/check-install
