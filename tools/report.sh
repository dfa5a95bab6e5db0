#!/usr/bin/env bash
# The periodic job's report: current.jsonl in the folder RESULTS (results), against baseline.jsonl if that is there.
set -euo pipefail
cd "$(dirname "$0")/.."
results=${RESULTS:-results}

against=()
[ ! -e "$results/baseline.jsonl" ] || against=(--against "$results/baseline.jsonl")
rankwise report "$results/current.jsonl" ${against[@]+"${against[@]}"} \
    --html "$results/report.html" --json "$results/report.json" --markdown "$results/report.md"
