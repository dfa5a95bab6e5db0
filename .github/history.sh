#!/usr/bin/env bash
# The results of the last scheduled runs, in history/RUN_ID.jsonl. The workflow caches that folder.
#
#   history.sh choose-baseline   copy the newest run before this one to results/baseline.jsonl
#   history.sh join-shards       make results/current.jsonl of those in shards/; it is finished if all SHARDS are
#   history.sh add               keep this run's results, and forget all but the last seven
set -euo pipefail
mkdir -p history results

runs() { find history -name '*.jsonl' -exec basename {} .jsonl \; | sort -n; }

case "${1:-}" in
choose-baseline)
    # A re-run has the id of its first attempt, and must not be held against that.
    earlier=$(runs | awk -v own="$GITHUB_RUN_ID" '$1 < own' | tail -n 1)
    [ -z "$earlier" ] || cp "history/$earlier.jsonl" results/baseline.jsonl
    ;;
join-shards)
    # Whole lines only: a shard that was killed may end in half a line.
    for file in shards/*/current.jsonl; do head -n "$(wc -l < "$file")" "$file"; done > results/current.jsonl
    [ "$(find shards -name finished | wc -l)" -ne "$SHARDS" ] || touch results/finished
    ;;
add)
    cp results/current.jsonl "history/$GITHUB_RUN_ID.jsonl"
    runs | sort -nr | tail -n +8 | while read -r run; do rm "history/$run.jsonl"; done
    ;;
*)
    echo "usage: history.sh choose-baseline | join-shards | add" >&2
    exit 2
    ;;
esac
