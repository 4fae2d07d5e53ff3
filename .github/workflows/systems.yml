name: Systems

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, system: aarch64-macos }
          - { runner: ubuntu-22.04-arm, system: aarch64-linux }
          - { runner: ubuntu-22.04, system: x86_64-linux }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      MACOSX_DEPLOYMENT_TARGET: "13.0"
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0
      - name: Install GNU's tools, which the tests' scripts use
        if: runner.os == 'macOS'
        run: |
          brew install bash coreutils findutils gnu-sed gnu-tar grep jq sqlite
          prefix=$(brew --prefix)
          tools=$(printf '%s:' "$prefix"/opt/{coreutils,findutils,gnu-sed,gnu-tar,grep}/libexec/gnubin)
          echo "BELAY_TEST_PATH=$tools$prefix/opt/sqlite/bin:$prefix/bin" >>"$GITHUB_ENV"
          # The usual one is behind a link, and the tests compare paths.
          echo "TMPDIR=/private/tmp" >>"$GITHUB_ENV"
      - if: runner.os == 'Linux'
        run: tests/install acl attr jq sqlite3
      - run: cargo build --release --locked
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: target/release/belay
      - name: Run the folder tests
        run: |
          cargo build --locked --package belay --package belay-tests --bin belay --test e2e
          cargo test --locked --package belay --package belay-tests --test e2e -- --skip machine --skip container folder:: restore:: undo::

  package:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: binaries
      - run: tests/install mmdebstrap
      - name: Build the release files
        run: |
          chmod +x binaries/*/belay
          export BELAY_BIN=$PWD/binaries/x86_64-linux/belay
          export BELAY_DOWNLOADS=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME
          for system in aarch64-linux aarch64-macos; do
            BELAY_SYSTEM=$system BELAY_FOREIGN_BIN=binaries/$system/belay tui/package dist
          done
          tui/package dist
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist
