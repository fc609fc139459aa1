name: Long suites

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        suite: [faults, fleet, fuzz, sandboxes, servers, upgrades]
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrades build the first release from the history.
          fetch-depth: 0
      - uses: ./.github/actions/setup
      - run: .ci/${{ matrix.suite }}
