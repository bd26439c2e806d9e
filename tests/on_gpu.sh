#!/usr/bin/env bash
# `make test-gpu`. It downloads nothing, and leaves the environment of $PYTHON as it is.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}

fail() {
  echo "make test-gpu: $*" >&2
  exit 1
}

"$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null ||
  fail "there is no GPU here that the torch of $PYTHON can use."
for package in hypothesis pip pytest setuptools; do
  "$PYTHON" -c "import $package" 2>/dev/null || fail "$PYTHON needs $package."
done

bin=$PWD/.venv-gpu/bin
scripts=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
PATH=$PATH:$scripts

if [ -z "${PARTS:-}" ]; then
  echo "== Building, in .venv-gpu"
  "$PYTHON" -m venv --without-pip .venv-gpu
  packages=$("$bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$PYTHON" - >"$packages/outer.pth" <<'PY'
import sys
for folder in sys.path:
    if folder.endswith("-packages"):
        print(f"import site; site.addsitedir({folder!r})")
PY
  cp tests/support/count_launches.py "$packages"
  echo "import count_launches" >"$packages/count_launches.pth"
  # Another version of ninja than pip's would discard an earlier build.
  PATH=$scripts:$PATH CMAKE_ARGS="${CMAKE_ARGS:-} -DDENSECOLL_CUDA=ON" \
    "$bin/python" -m pip install --quiet --no-index --no-build-isolation --no-deps \
    --ignore-installed --disable-pip-version-check .
fi

SECONDS_LEFT=$((${MINUTES:-10} * 60 - SECONDS)) PYTHONPATH=tests${PYTHONPATH:+:$PYTHONPATH} \
  exec "$bin/python" -m support.gpu_parts "$@"
