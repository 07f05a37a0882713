#!/usr/bin/env bash
# Usage: install.sh [PYTHON]
# Installs goldens beside that Python's torch, from this folder alone. torch, torch_npu and NumPy stay as they are.
set -euo pipefail
python=$(command -v "${1:-${PYTHON:-python3}}") || { echo "no such Python; name the one that has torch" >&2; exit 2; }
kit=$(cd "$(dirname "$0")" && pwd)
fail() { echo "install.sh: $*" >&2; exit 2; }

(cd "$kit" && sha256sum --quiet --check SHA256SUMS) || fail "the kit is damaged; copy it again"
found=$("$python" -c 'import platform, sys; print("%d.%d" % sys.version_info[:2], platform.machine())')
[ "$found" = "@TARGET@" ] || fail "this kit is for Python @TARGET@, and $python is $found; name another Python, or build a kit for it"
"$python" -c 'import importlib.metadata as m; m.version("torch"), m.version("numpy")' 2>/dev/null ||
  fail "$python lacks torch or NumPy; name the Python that has them, as install.sh PYTHON"

install() {
  PIP_CONFIG_FILE=/dev/null "$python" -m pip --isolated --disable-pip-version-check install --quiet --no-index "$@" ||
    fail "pip could not install from the kit; see its message above"
}
install --find-links "$kit/wheels" --requirement "$kit/requirements.txt"
install --no-deps --force-reinstall "$kit"/wheels/goldens-*.whl
echo "Installed. Next: $python -m goldens doctor, then $python -m goldens replay --store $kit/cases.goldens"
