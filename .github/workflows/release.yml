name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: rust:1.95-trixie
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update -qq && apt-get install -qq -y python3-venv qemu-user libc6-arm64-cross
          rustup target add aarch64-unknown-linux-gnu
          python3 -m venv ~/.cache/rankrun-dev/python
          ~/.cache/rankrun-dev/python/bin/pip install --constraint tests/requirements/current.txt maturin ziglang
      - run: scripts/release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
