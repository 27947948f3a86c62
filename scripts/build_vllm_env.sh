#!/usr/bin/env bash
# Builds an environment in which the official vllm and vllm-omni wheels run on a CPU, for tests. Linux, Python 3.11.
# usage: scripts/build_vllm_env.sh [DIR]
set -euo pipefail

shim="$(cd "$(dirname "$0")" && pwd)/vllm_cpu"
target="${1:-.venv-vllm}"
if [ -n "$(ls -A "$target" 2>/dev/null)" ] && [ ! -f "$target/.for-vllm" ]; then
  echo "error: $target holds something that this script did not build. Name a new folder." >&2
  exit 1
fi

mkdir -p "$target"
touch "$target/.for-vllm"
[ -x "$target/bin/pip" ] || "${PYTHON:-python3}" -m venv "$target"
pip=("$target/bin/python" -m pip --quiet)
"${pip[@]}" install torch==2.13.0
"${pip[@]}" install --no-deps --no-compile -r "$shim/requirements.txt"
# A CUDA build of torch brings triton, and vLLM would then choose kernels that need a GPU.
"${pip[@]}" --quiet uninstall --yes triton
# Omni's server imports torchaudio, which works without its compiled half and cannot load that without CUDA.
rm -f "$target"/lib/python*/site-packages/torchaudio/lib/*.so
"${pip[@]}" install --no-deps --force-reinstall "$shim"
touch "$target/.installed"
