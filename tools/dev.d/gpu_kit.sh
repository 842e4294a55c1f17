# Packs the programs with their libraries. Sourced by tools/dev, which sets the variables.
# shellcheck shell=bash disable=SC2154

make_gpu_kit() {
  local kit=$root/build/gpu-kit program library mebibytes
  local programs=(optbench optbench_tests )
  configure_with_tests release
  grep -q optbench_cuda_kernels "$root/build/build.ninja" || fail "the GPU kit needs the CUDA toolkit"
  cmake --build "$root/build" -j "$jobs" --target "${programs[@]}"

  rm -rf "$kit"
  mkdir -p "$kit/bin" "$kit/lib" "$kit/glibc"
  cp "$root/tools/gpu-kit/run" "$kit"
  cp -rL "$root/build/lib/python" "$kit/lib"
  for program in "${programs[@]}"; do
    strip -o "$kit/bin/$program" "$root/build/bin/$program"
    ldd "$root/build/bin/$program" | grep -o '/.* (' | sed 's/ ($//' | while read -r library; do
      case ${library##*/} in
        ld-linux*) cp -L "$library" "$kit/glibc/loader" ;;
        libm.so*) cp -L "$library" "$kit/glibc" ;;
        # The NVIDIA driver asks for the other three, and they must match the C library.
        libc.so*) cp -L "$library" "${library%/*}"/{libdl.so.2,libpthread.so.0,librt.so.1} "$kit/glibc" ;;
        libdl.so* | libpthread.so* | librt.so*) ;;
        *) strip -o "$kit/lib/${library##*/}" "$library" ;;
      esac
    done
  done
  mebibytes=$(du -sm --apparent-size "$kit" | cut -f1)
  ((mebibytes < 40)) || fail "the GPU kit is $mebibytes MiB, and must stay under 40"
  echo "Copy build/gpu-kit ($mebibytes MiB) to a machine with a GPU, and there run: gpu-kit/run"
}
