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

# Builds the stand-ins for NVIDIA's libraries, against the headers in the wheels that PyTorch brings.
# A definition that differs from its header's fails to compile, or gets a name that is never found.
use_stand_ins() {
  use_python
  local site sources=$PWD/crates/surefoot-cuda/tests/stand_ins
  site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  local nvidia=$site/nvidia/cu13 folder=${CARGO_TARGET_DIR:-$PWD/target}/stand-ins
  mkdir -p "$folder"
  if [[ ! -e $folder/all.so || $(find "$sources" -newer "$folder/all.so") ]]; then
    c++ -std=c++20 -O2 -shared -fPIC -ffp-contract=off -Wall -Werror -Wl,-Bsymbolic \
      -isystem "$nvidia/include" -DSHIM="\"$sources/shim.h\"" "$sources"/*.cpp -o "$folder/all.so"
  fi
  for name in libcuda.so.1 libcublas.so.13 libcusolver.so.12; do ln -sf all.so "$folder/$name"; done
  export SUREFOOT_STAND_INS=$folder SUREFOOT_KERNEL_CACHE=$folder/kernels
  export SUREFOOT_NVIDIA=$nvidia PATH=$PATH:$site/triton/backends/nvidia/bin
}
