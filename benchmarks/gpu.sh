#!/usr/bin/env bash
# Everything that needs an NVIDIA GPU, in parts that are each meant to take under ten minutes, the most valuable first.
#
#   benchmarks/gpu.sh PART DATA_FOLDER [flags of speed.py]
#
# PART is resuming, tests, missing, families, preferences, known or all. Each leaves its log in $OUT, or else here.
set -uo pipefail
here=$(dirname "$0") part=$1
shift

tests() {
  mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' "$here/../tests")
  OMP_NUM_THREADS=1 python -m pytest -m gpu -n 6 --dist worksteal -q --disable-warnings "${files[@]}" "$@"
}

speed() { python "$here/speed.py" "$@" --profile --timeout 150; }

run() {
  case $1 in
    resuming) tests -k 'resumed or waits' --tb=long -rA ;;
    tests) tests --tb=short ;;
    missing) speed "${@:2}" --only qlora-16x8 full qlora-2048 prefix --sides hf_ext batch '^unsloth$' ;;
    families) speed "${@:2}" --only hybrid mixture --sides recipe 'hf_ext$' batch ;;
    preferences) python "$here/preferences.py" "${@:2}" --model llama-8b --only dpo-prompts dpo-answers ;;
    known) speed "${@:2}" --only qlora-2x4 pretrain ;;
    *) echo "No part is called $1." && false ;;
  esac 2>&1 | tee "${OUT:-.}/$1.log"
}

status=0
for each in ${part/#all/resuming tests missing families preferences known}; do
  run "$each" "$@" || status=$?
done
exit $status
