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
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          sudo apt-get update -qq && sudo apt-get install -qq -y qemu-user libc6-arm64-cross
          rustup toolchain install 1.95 --profile minimal --target aarch64-unknown-linux-gnu
          rustup default 1.95
          python3 -m venv ~/.cache/rankrun-dev/python
          ~/.cache/rankrun-dev/python/bin/pip install --constraint tests/requirements/current.txt maturin ziglang
      - run: scripts/release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
