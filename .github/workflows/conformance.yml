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
          - { backend: seatbelt, os: macos-14 }
          - { backend: seatbelt, os: macos-15 }
          - { backend: linux, os: ubuntu-22.04 }
          - { backend: landlock, os: ubuntu-24.04 }
          - { backend: docker, os: ubuntu-24.04 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    env:
      AGENT_TEST_BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      # Fails the job if the backend cannot start, so that a suite of skips never passes.
      - run: agent sandbox --backend "$AGENT_TEST_BACKEND" -- true
      - run: python -m pytest -n 2 tests/conformance
