#!/usr/bin/env bash
# The periodic job: doctor, all tests with the wide matrix and the disabled list, and the report.
#
#   tools/periodic.sh [PYTEST_ARGS]
#
# RESULTS is the folder for this run (results); an interrupted run there is resumed. If it holds the results of a
# finished run, they become the baseline. RANKS_BACKEND is auto, gloo or nccl. DISABLED_TESTS_FILE names the list.
# PROGRAMS_SEED chooses the random programs; by default each run has a new one. SHARD, such as 1/3, runs a part of the
# tests, and leaves the report to one run of report.sh on all parts.
set -euo pipefail
cd "$(dirname "$0")/.."
results=${RESULTS:-results}
backend=--ranks-backend=${RANKS_BACKEND:-auto}

mkdir -p "$results"
rankwise doctor "$backend"
if [ -e "$results/finished" ]; then
    mv "$results/current.jsonl" "$results/baseline.jsonl"
    rm -f "$results/finished" "$results/seed"
fi
# A resumed run keeps its seed.
[ -s "$results/seed" ] || date +%s > "$results/seed"
export PROGRAMS_SEED=${PROGRAMS_SEED:-$(cat "$results/seed")}

status=0
pytest -m "not xla and not gpu" "$backend" --continue-on-collection-errors ${SHARD:+"--ranks-shard=$SHARD"} \
    --ranks-disabled "${DISABLED_TESTS_FILE:-tools/disabled.json}" \
    --ranks-results "$results/current.jsonl" --ranks-resume "$@" || status=$?
# Any other status means that the run did not finish, and its results must not become a baseline.
[ "$status" -le 1 ] || exit "$status"
touch "$results/finished"

[ -n "${SHARD:-}" ] || tools/report.sh
# A failure that is no longer new still fails the job, until it is fixed or disabled.
exit "$status"
