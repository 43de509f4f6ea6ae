# Set-up that scripts/test, scripts/bench and .ci/run share. Source it.
# Downloads are kept outside the checkout, so that every clone reuses them.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
cache=${SUREFOOT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/surefoot}
python=${PYTHON:-python3}

announce() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# Activates a virtual environment with PyTorch, the oracles and the linters.
use_python() {
  local venv=$cache/venv
  if ! cmp -s pyproject.toml "$venv/pyproject.toml"; then
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet "pip>=25.1"
    "$venv/bin/python" -m pip install --quiet --no-compile --group dev
    cp pyproject.toml "$venv/"
  fi
  source "$venv/bin/activate"
}

# The same, with this checkout's package built and installed.
use_package() {
  use_python
  PIP_QUIET=1 maturin develop --release --locked --quiet
}

# Puts NVIDIA's run-time compiler on the library path. It needs no GPU.
use_nvrtc() {
  local folder=$cache/nvrtc
  if [[ ! -e $folder/nvidia/cu13/lib/libnvrtc.so.13 ]]; then
    "$python" -m pip install --quiet --upgrade --target "$folder" "nvidia-cuda-nvrtc>=13,<14"
  fi
  export LD_LIBRARY_PATH=$folder/nvidia/cu13/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
