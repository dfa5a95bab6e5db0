name: periodic
on:
  schedule:
    - cron: "17 3 * * *"
  pull_request:
    types: [labeled, synchronize, reopened]
permissions:
  contents: read
jobs:
  suite:
    if: >-
      github.event_name == 'schedule' || github.event.label.name == 'ciflow/periodic' ||
      (github.event.action != 'labeled' && contains(github.event.pull_request.labels.*.name, 'ciflow/periodic'))
    strategy:
      fail-fast: false
      matrix:
        include:
          # The widest tests have 8 ranks, and each needs a GPU.
          - { runner: multi-gpu, backend: nccl, torch: 2.13.0, workers: "4" }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.11.0, workers: auto }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.13.0, workers: auto }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.16.0, workers: auto }
    uses: ./.github/workflows/shards.yml
    with:
      runner: ${{ matrix.runner }}
      backend: ${{ matrix.backend }}
      torch: ${{ matrix.torch }}
      workers: ${{ matrix.workers }}
  xla:
    if: >-
      github.event_name == 'schedule' || github.event.label.name == 'ciflow/periodic' ||
      (github.event.action != 'labeled' && contains(github.event.pull_request.labels.*.name, 'ciflow/periodic'))
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-xla
