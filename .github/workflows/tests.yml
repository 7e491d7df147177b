name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      environments: ${{ steps.list.outputs.environments }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt tox
      - id: list
        run: |
          environments=$(python tools/ci_jobs.py)
          echo "environments=$environments" >>"$GITHUB_OUTPUT"

  tox:
    needs: list
    name: ${{ matrix.environment }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.list.outputs.environments) }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The public API is compared with the release's.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./run tox -e "$ENVIRONMENT"
        env:
          ENVIRONMENT: ${{ matrix.environment }}
