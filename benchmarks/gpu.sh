#!/usr/bin/env bash
# Everything that needs an NVIDIA GPU: the tests side by side, and then the benchmark with the card to itself.
#
#   benchmarks/gpu.sh DATA_FOLDER [flags of speed.py]
#
# The benchmark runs even if a test fails, and the exit status is then that failure.
set -u
tests=$(dirname "$0")/../tests
mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' "$tests")
OMP_NUM_THREADS=1 python -m pytest -m gpu -n 6 --dist worksteal -q --tb=short --disable-warnings "${files[@]}"
status=$?
python "$(dirname "$0")/speed.py" "$@" || exit
exit $status
