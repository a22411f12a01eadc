name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch and the test models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Each entry is named by its recipe or its release, so an older cache is safe to build on.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/vllm-gguf-suite
          key: fixtures-${{ hashFiles('tests/support/**', 'tools/**') }}
          restore-keys: fixtures-
      - run: make test
