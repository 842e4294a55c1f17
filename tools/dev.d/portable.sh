# Packs the program with all that it loads. Sourced by tools/dev, which sets the variables.
# shellcheck shell=bash disable=SC2154

# lay_out_portable FOLDER [ANOTHER PROGRAM OF THE BUILD ...]
lay_out_portable() {
  local top=$1 program library name
  shift
  rm -rf "$top"
  cmake --install "$root/build" --prefix "$top" --component program --strip >/dev/null
  mv "$top/bin" "$top/libexec"
  mkdir "$top/bin" "$top/runtime"
  for program in "$@"; do strip -o "$top/libexec/$program" "$root/build/bin/$program"; done
  for program in optbench "$@"; do
    cp "$root/tools/portable/launcher" "$top/bin/$program"
    ldd "$root/build/bin/$program" | grep -o '/.* (' | sed 's/ ($//' | while read -r library; do
      case ${library##*/} in
        ld-linux*) bundle "$top" runtime/loader "$library" ;;
        libm.so* | libstdc++.so* | libgcc_s.so*) bundle "$top" "runtime/${library##*/}" "$library" ;;
        libc.so*)
          # The NVIDIA driver and MPI ask for the others, and they must match the C library.
          for name in libc.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1; do
            bundle "$top" "runtime/$name" "${library%/*}/$name"
          done
          ;;
        libdl.so* | libpthread.so* | librt.so* | liboptbench_*) ;;
        *)
          bundle "$top" "lib/${library##*/}" "$library"
          strip "$top/lib/${library##*/}"
          ;;
      esac
    done
  done
}

# bundle FOLDER PATH LIBRARY copies another project's library to FOLDER/PATH, and adds its licence.
bundle() {
  local name=${2##*/}
  install "$3" "$1/$2"
  cmake "-DCMAKE_INSTALL_PREFIX=$1" "-DNAME=${name%%.*}" "-DPLACE=$3" -P "$root/cmake/bundle.cmake"
}

make_tarball() {
  local name
  build
  name=$("$root/build/bin/optbench" --version | tr ' ' -)-$(uname -m)
  lay_out_portable "$root/build/$name"
  tar -C "$root/build" --owner 0 --group 0 -czf "$root/build/$name.tar.gz" "$name"
  rm -rf "${root:?}/build/$name"
  echo "$root/build/$name.tar.gz"
}

# pack_peers FOLDER: one archive for each package, since a rented machine may have no network.
pack_peers() {
  local requirement files=$1/files
  make_venv "$venv"
  while read -r requirement; do
    if "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-compile \
      --target "$files" "$requirement"; then
      # bitsandbytes has a library for each CUDA and ROCm, and all of those would not fit.
      find "$files" -name 'libbitsandbytes_*' ! -name '*_cpu.so' ! -name '*_cuda130.so' -delete
      tar -C "$files" -czf "$1/${requirement%%==*}.tar.gz" .
    else
      echo "tools/dev: the GPU kit will not carry $requirement" >&2
    fi
    rm -rf "$files"
  done <"$root/tools/gpu-kit/peers.txt"
}

make_gpu_kit() {
  local kit=$root/build/gpu-kit mebibytes
  configure_with_tests release
  grep -q optbench_cuda_kernels "$root/build/build.ninja" || fail "the GPU kit needs the CUDA toolkit"
  cmake --build "$root/build" -j "$jobs" --target optbench optbench_tests
  lay_out_portable "$kit" optbench_tests
  cmake --install "$root/build" --prefix "$kit" --component test_licences >/dev/null
  cp "$root"/tools/gpu-kit/{run,parts.sh,small_job.py} "$kit"
  pack_peers "$kit/peers"
  tar -C "$root/build" --owner 0 --group 0 -czf "$kit.tar.gz" gpu-kit
  mebibytes=$(du -sm --apparent-size "$kit.tar.gz" | cut -f1)
  # With the sources beside it, it then fits an upload of 64 MiB.
  ((mebibytes < 54)) || fail "the GPU kit is $mebibytes MiB, and must stay under 54"
  echo "Unpack build/gpu-kit.tar.gz ($mebibytes MiB) on a machine with a GPU, and see: gpu-kit/run --help"
}
