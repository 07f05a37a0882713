# Sourced by the scripts beside it. Each function sets `python` to an interpreter that has goldens installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
base_python=${PYTHON:-python3}
export TORCH_DEVICE_BACKEND_AUTOLOAD=0 PIP_DISABLE_PIP_VERSION_CHECK=1

# Usage: install_once VENV PIP_ARGUMENT...
install_once() {
  local venv=$1 stamp
  shift
  stamp="$venv/installed-$({ echo "$@"; cat "$root/pyproject.toml"; } | cksum | cut -d' ' -f1)"
  python="$venv/bin/python"
  if [ ! -e "$stamp" ]; then
    echo "Installing into $venv" >&2
    "$python" -m pip install --quiet "$@"
    touch "$stamp"
  fi
}

# A venv of its own, with the torch that development pins. Usage: use_pinned_torch [EXTRAS]
use_pinned_torch() {
  [ -x "$root/.venv/bin/python" ] || "$base_python" -m venv "$root/.venv"
  install_once "$root/.venv" torch==2.13.0 --editable "$root${1:+[$1]}"
}

# A venv that borrows this machine's torch, torch_npu and NumPy if it has them, and cannot replace them.
use_installed_torch() {
  local venv="$root/.venv-quickstart"
  if ! "$base_python" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null; then
    use_pinned_torch
    return
  fi
  [ -x "$venv/bin/python" ] || "$base_python" -m venv "$venv"
  "$base_python" - "$venv" <<'PYTHON'
import glob, importlib.metadata as metadata, pathlib, sys

venv = pathlib.Path(sys.argv[1])
matched = [it for it in metadata.distributions() if (it.metadata["Name"] or "").lower() in ("torch", "numpy")]
pins = {it.metadata["Name"]: it.version for it in reversed(matched)}
(venv / "pins.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
folders = [path for path in sys.path if path.endswith("-packages")]
(own,) = glob.glob(f"{glob.escape(str(venv))}/lib/python*/site-packages")
pathlib.Path(own, "borrowed.pth").write_text("".join(f"import site; site.addsitedir({it!r})\n" for it in folders))
PYTHON
  install_once "$venv" --constraint "$venv/pins.txt" --editable "$root"
}

# Usage: need PROGRAM DEBIAN_PACKAGE WHAT_FOR
need() {
  command -v "$1" >/dev/null && return
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing $2, for $3" >&2
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$2" >/dev/null && return
  fi
  echo "$1 is needed for $3; install it (on Debian: apt-get install $2)" >&2
  return 2
}
