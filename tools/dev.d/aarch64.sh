# Cross-builds the CPU code and tests it under qemu. Sourced by tools/dev, which sets the variables.
# shellcheck shell=bash disable=SC2154

# The libraries are unpacked in a folder, so the system gets no second architecture.
make_aarch64_root() {
  local top=$1 apt=$1.apt package
  [[ ! -d $top ]] || return 0
  mkdir -p "$apt"/{lists,archives}/partial
  : >"$apt/status"
  local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$apt/lists"
    -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt" -o "APT::Sandbox::User=$(id -un)")
  apt-get "${options[@]}" update || true
  apt-get "${options[@]}" install --yes --download-only --no-install-recommends \
    "${library_packages[@]}" "${test_library_packages[@]}" >/dev/null || fail "could not download arm64 libraries"
  for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$apt/root"; done
  mv "$apt/root" "$top"
  rm -rf "$apt"
}

test_aarch64() {
  local folder=$root/build/aarch64 suite
  install_packages cmake ninja-build pkgconf g++-aarch64-linux-gnu qemu-user
  make_aarch64_root "$folder/root"
  configure aarch64 -DOPTBENCH_TESTS=ON -DOPTBENCH_WERROR="${CI:-OFF}"
  cmake --build "$folder" -j "$jobs" --target optbench optbench_tests
  local qemu=(qemu-aarch64 -cpu neoverse-n1 -L "$folder/root")
  "${qemu[@]}" "$folder/bin/optbench" info
  "${qemu[@]}" "$folder/bin/optbench_tests" --gtest_brief=1 --gtest_filter='*Conformance*:*Matrices*:*Conversion*:Draws.*:ExactSum.*:FormatTable.*:Remainder.*:Scale.*'
  # The baselines were made on x86-64, so a digest that differs is a regression.
  for suite in quick edge-values groups fp8; do
    "${qemu[@]}" "$folder/bin/optbench" run "$suite" --backend cpu --json "$folder/$suite.json" \
      --baseline "$root/results/baselines/$suite.json"
  done
}
