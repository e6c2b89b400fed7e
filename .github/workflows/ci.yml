name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The test clusters are made of namespaces and of Debian's packages.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --volume /tmp
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - name: Install Python and the linters
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update -qq && apt-get install -qq -y python3-dev python3-venv python-is-python3
          rustup component add clippy rustfmt
      - run: .ci/run
        env:
          # The data in ../shared is not part of the repository.
          RANKRUN_TEST_WITHOUT_DATA: 1
