# The periodic job on one backend and one torch: three shards, and one report on all of them.
name: shards
on:
  workflow_call:
    inputs:
      runner: { type: string, required: true }
      backend: { type: string, required: true }
      torch: { type: string, required: true }
      workers: { type: string, required: true }
permissions:
  contents: read
env:
  PR_BODY: ${{ github.event.pull_request.body }}
  TORCH: ${{ inputs.torch }}
  JOB: ${{ inputs.backend }}-${{ inputs.torch }}
  SHARDS: 3
jobs:
  shard:
    strategy:
      fail-fast: false
      matrix:
        number: [1, 2, 3]
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: The GPU acceptance run
        if: inputs.backend == 'nccl' && matrix.number == 1
        run: make ".venv-$TORCH/ready" && make test-gpu PYTHON=".venv-$TORCH/bin/python"
      - if: ${{ !cancelled() }}
        run: make periodic ARGS="-n $WORKERS --dist worksteal"
        env:
          RANKS_BACKEND: ${{ inputs.backend }}
          SHARD: ${{ matrix.number }}/${{ env.SHARDS }}
          WORKERS: ${{ inputs.workers }}
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: shard-${{ env.JOB }}-${{ matrix.number }}
          path: results
          # A shard that runs again replaces its results, and the others' stay.
          overwrite: true
  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-${{ env.JOB }}-*
          path: shards
      - name: Fetch the results of the last scheduled runs
        uses: actions/cache/restore@v5
        with:
          path: history
          key: history-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ env.JOB }}-
      - run: .github/history.sh choose-baseline && .github/history.sh join-shards
      - run: make report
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
