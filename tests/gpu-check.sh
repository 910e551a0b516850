#!/usr/bin/env bash
# Builds against the installed torch, tests on the GPU, runs compute-sanitizer, and benchmarks.
# Every stage after the build runs, even if an earlier one fails. docs/cuda.md says what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$PWD/build/gpu-check
results=${RESULTS:-benchmarks/results/layer-cuda.json}

CUDAARCHS=$("$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("gpu-check: torch finds no GPU, no driver, or is built for the CPU only")
capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
print(*(f"{major}{minor}-real" for major, minor in capabilities), sep=";")')
"$python" -m pip install --quiet --no-index --no-deps --ignore-requires-python --no-build-isolation --upgrade \
  --target "$work-site" --config-settings build-dir="$work" \
  --config-settings cmake.define.TREEATTN_CUDA=ON \
  --config-settings cmake.define.CMAKE_CUDA_ARCHITECTURES="$CUDAARCHS" .
export PYTHONPATH=$work-site${PYTHONPATH:+:$PYTHONPATH} TREEATTN_TEST_DEVICE=cuda OMP_NUM_THREADS=1
export TORCHINDUCTOR_CACHE_DIR=$work/inductor

failed=()
stage() {
  echo "== $1, after $SECONDS s"
  "${@:2}" || failed+=("$1")
}
pytest=("$python" -m pytest --quiet -p no:cacheprovider)
benchmark=("$python" benchmarks/layer.py --device cuda --modes loss
  --rows 4096 65536 --run-rows 4096 65536)

mapfile -t files < <(grep -lE '^def test_\w+\(.*\bdevice\b' tests/test_*.py)

# Compiling the rivals takes minutes of CPU time, so it fills torch's cache while the tests run.
# A job, like the largest test, takes up to 10 GiB of the GPU's memory.
jobs=$("$python" -c 'import torch; print(max(torch.cuda.mem_get_info()[0] // 10**10 - 1, 1))')
printf -- '--shapes=%s\n' {deep,mnist,regress,shallow,letter,bits256,table8}' --inputs='{certain,beliefs} |
  xargs -P "$jobs" -L 1 "${benchmark[@]}" --parts speed >"$work/warm.log" 2>&1 &

# Without torch's cache, each array is an allocation whose edges the sanitizer knows.
declare -A sanitizers
for tool in memcheck racecheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
    --report-api-errors no --kernel-name kernel_substring=treeattn \
    "${pytest[@]}" tests/test_cuda_device.py -k reach_every_kernel >"$work/$tool.log" 2>&1 &
  sanitizers[$tool]=$!
done
stage tests "${pytest[@]}" --numprocesses auto --maxprocesses 6 --tb short "${files[@]}"
for tool in "${!sanitizers[@]}"; do
  stage "$tool" wait "${sanitizers[$tool]}"
  tail -n 20 "$work/$tool.log"
done

# What the rivals' autotuner chose on a busy GPU may not be their best.
wait
find "$work" -name '*.best_config' -delete
stage benchmark "${benchmark[@]}" --parts speed trained run fit --out "$results"

if ((${#failed[@]})); then
  echo "gpu-check failed after $SECONDS s: ${failed[*]}" >&2
  exit 1
fi
echo "gpu-check passed in $SECONDS s, and wrote $results"
