name: periodic
on:
  schedule:
    - cron: "17 3 * * *"
  pull_request:
    types: [labeled]
permissions:
  contents: read
env:
  PR_BODY: ${{ github.event.pull_request.body }}
jobs:
  suite:
    if: github.event_name == 'schedule' || github.event.label.name == 'ciflow/periodic'
    strategy:
      fail-fast: false
      matrix:
        include:
          # The widest tests have 8 ranks, and each needs a GPU.
          - { runner: multi-gpu, backend: nccl, torch: 2.13.0 }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.11.0 }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.13.0 }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.16.0 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Fetch the last scheduled run's results
        uses: actions/cache/restore@v4
        with:
          path: results
          key: results-${{ matrix.backend }}-${{ matrix.torch }}-${{ github.run_id }}
          restore-keys: results-${{ matrix.backend }}-${{ matrix.torch }}-
      - name: The GPU acceptance run
        if: matrix.backend == 'nccl'
        run: make ".venv-$TORCH/ready" && make test-gpu PYTHON=".venv-$TORCH/bin/python"
        env:
          TORCH: ${{ matrix.torch }}
      - if: ${{ !cancelled() }}
        run: make periodic
        env:
          TORCH: ${{ matrix.torch }}
          RANKS_BACKEND: ${{ matrix.backend }}
      - if: always() && github.event_name == 'schedule' && hashFiles('results/finished') != ''
        uses: actions/cache/save@v4
        with:
          path: results
          key: results-${{ matrix.backend }}-${{ matrix.torch }}-${{ github.run_id }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.backend }}-${{ matrix.torch }}
          path: results
  xla:
    if: github.event_name == 'schedule' || github.event.label.name == 'ciflow/periodic'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-xla
