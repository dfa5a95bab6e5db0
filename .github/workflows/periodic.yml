name: periodic
on:
  schedule:
    - cron: "17 3 * * *"
  pull_request:
    types: [labeled, synchronize, reopened]
permissions:
  contents: read
env:
  PR_BODY: ${{ github.event.pull_request.body }}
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
          - { runner: multi-gpu, backend: nccl, torch: 2.13.0, workers: 4 }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.11.0, workers: auto }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.13.0, workers: auto }
          - { runner: ubuntu-latest, backend: gloo, torch: 2.16.0, workers: auto }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    env:
      TORCH: ${{ matrix.torch }}
      JOB: ${{ matrix.backend }}-${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Fetch the results of the last scheduled runs
        uses: actions/cache/restore@v5
        with:
          path: history
          key: history-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ env.JOB }}-
      - run: .github/history.sh choose-baseline
      - name: The GPU acceptance run
        if: matrix.backend == 'nccl'
        run: make ".venv-$TORCH/ready" && make test-gpu PYTHON=".venv-$TORCH/bin/python"
      - if: ${{ !cancelled() }}
        run: make periodic ARGS="-n $WORKERS --dist worksteal"
        env:
          RANKS_BACKEND: ${{ matrix.backend }}
          WORKERS: ${{ matrix.workers }}
      - name: Put the report into the job's summary
        if: always() && hashFiles('results/report.md') != ''
        run: cat results/report.md >> "$GITHUB_STEP_SUMMARY"
      - id: history
        if: always() && github.event_name == 'schedule' && hashFiles('results/finished') != ''
        run: .github/history.sh add
      - if: always() && steps.history.outcome == 'success'
        uses: actions/cache/save@v5
        with:
          path: history
          # A cache cannot be replaced, so each attempt has its own.
          key: history-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: results-${{ env.JOB }}-${{ github.run_attempt }}
          path: |
            results
            !results/baseline.jsonl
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
