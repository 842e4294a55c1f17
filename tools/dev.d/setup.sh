# Installs what is missing. Sourced by tools/dev, which sets `root` and reads the lists.
# shellcheck shell=bash disable=SC2034,SC2154

library_packages=(libhwy-dev libfmt-dev libcli11-dev nlohmann-json3-dev libxxhash-dev libre2-dev
  libeigen3-dev libbenchmark-dev libyaml-dev rapidjson-dev libpugixml-dev libutf8proc-dev
  libtomlplusplus-dev)
build_packages=(g++ cmake ninja-build pkgconf "${library_packages[@]}")
# A site's own MPI wins.
command -v mpicxx >/dev/null || build_packages+=(libopenmpi-dev openmpi-bin)
test_library_packages=(libgtest-dev libgmock-dev librapidcheck-dev)
test_packages=("${test_library_packages[@]}" python3 libopenblas0-pthread)
lint_packages=(git clang-format clang-tidy shellcheck)
venv=$root/build/venv
torch_python=${OPTBENCH_TORCH_PYTHON:-$root/build/torch/bin/python}

fail() {
  echo "tools/dev: $1" >&2
  exit 1
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "tools/dev: no apt here, so these are taken to be installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "please have root run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "tools/dev: installing ${missing[*]}" >&2
  # One broken third-party source must not stop an install that does not need it.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=120 "${missing[@]}" >/dev/null ||
    fail "could not install ${missing[*]}; optbench needs Debian 12, Ubuntu 24.04 or later"
}

make_venv() {
  [[ ! -x $1/bin/pip ]] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  python3 -m venv "$1"
}

# The tests expect this version's defects. conda-forge's build is a fraction of PyPI's size.
install_torch() {
  "$torch_python" -c 'import torch' 2>/dev/null && return
  [[ -z ${OPTBENCH_TORCH_PYTHON:-} ]] || fail "$torch_python cannot import torch"
  echo "tools/dev: installing PyTorch 2.13 in build/torch" >&2
  rm -rf "$root/build/torch"
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$root/build/torch" --override-channels \
      --channel conda-forge python=3.12 pytorch-cpu=2.13 numpy pip
  else
    make_venv "$root/build/torch"
    "$torch_python" -m pip install --quiet --disable-pip-version-check 'torch==2.13.*' numpy
  fi
}

install_python_packages() {
  make_venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
}

# Prints its path; or nothing, without a CUDA compiler. A minimal toolkit lacks it.
install_cuobjdump() {
  local nvcc
  nvcc=$(PATH=$PATH:/usr/local/cuda/bin command -v "${CUDACXX:-nvcc}") || return 0
  if [[ -x ${nvcc%/*}/cuobjdump && -x ${nvcc%/*}/nvdisasm ]]; then
    echo "${nvcc%/*}/cuobjdump"
  else
    install_python_packages "$root/tests/cuda-requirements.txt" >&2 || fail "could not install cuobjdump"
    find "$venv" -type f -name cuobjdump
  fi
}
