name: Conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    name: ${{ matrix.backend }} on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: seatbelt, os: macos-15, without: "host-loopback,host-sockets" }
          - { backend: seatbelt, os: macos-26, without: "host-loopback,host-sockets" }
          - { backend: linux, os: ubuntu-24.04 }
          - { backend: landlock, os: ubuntu-24.04 }
          - { backend: docker, os: ubuntu-24.04 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    env:
      AGENT_TEST_BACKEND: ${{ matrix.backend }}
      # The chores use random ports and sockets in the workspace, which macOS shares with the host.
      AGENT_TEST_WITHOUT: ${{ matrix.without }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      - if: runner.os == 'macOS'
        run: sudo ifconfig lo0 alias 127.0.0.2 # the suite's stand-in for another host
      - if: matrix.backend == 'linux'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 # Ubuntu's default leaves only `landlock`
      # Fails the job if the backend cannot start, so that a suite of skips never passes.
      - run: agent sandbox --backend "$AGENT_TEST_BACKEND" -- true
      - run: agent doctor --backend "$AGENT_TEST_BACKEND" # with no waiver
      - run: python -m pytest -n 2 tests/conformance
