name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    # The Makefile installs Debian's programs where it runs as root.
    container:
      image: python:3.11-bookworm
      options: --cap-add SYS_ADMIN --shm-size 4g
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: .ci/run
