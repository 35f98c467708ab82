name: Newest libraries

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests run the previous release's examples, from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make minio rclone azurite .venv/installed-test
      - name: Upgrade, even past what the other test libraries ask for
        run: |
          .venv/bin/python -m pip install --upgrade jax jaxlib flax orbax-checkpoint
          .venv/bin/python -m pip list
      # The previous release itself need not work with libraries that came after it.
      - run: make cuda-compiler test ARGS=--ignore=tests/compatibility/test_old_files.py

  trainers:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test-trainers
