# Every linter, with warnings as errors. Sourced by tools/dev, which sets the variables.
# shellcheck shell=bash disable=SC2154

# Tracked or new, as long as they exist.
files_named() {
  local file
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    if [[ -f $file ]]; then echo "$file"; fi
  done
}

lint_workflow() {
  local program=$root/build/actionlint/bin/actionlint
  if command -v actionlint >/dev/null; then
    program=actionlint
  elif ! command -v micromamba >/dev/null; then
    echo "tools/dev: the GitHub example is not checked: that needs actionlint or micromamba" >&2
    return
  elif [[ ! -x $program ]]; then
    micromamba create --yes --quiet --prefix "$root/build/actionlint" --override-channels \
      --channel conda-forge actionlint
  fi
  "$program" examples/ci/github-actions.yml
}

lint() {
  cd "$root" || exit
  # clang-tidy takes seconds for a file, and every change up to that commit has passed it.
  local scope=(--since "$(<tools/dev.d/linted)")
  case "$*" in
    "") ;;
    --all) scope=() ;;
    *) usage_error "lint takes --all, not '$*'" ;;
  esac
  install_packages "${lint_packages[@]}"
  # Only for each file's own flags; nothing is built there.
  configure_with_tests release -B build/lint -DOPTBENCH_BATCH=OFF
  install_python_packages tools/dev.d/requirements.txt

  files_named '*.h' '*.cpp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
  files_named '*.sh' tools/dev tools/portable tools/gpu-kit/run .ci/run | xargs shellcheck --external-sources
  lint_workflow
  "$venv/bin/ruff" check --quiet --no-cache .
  "$venv/bin/ruff" format --quiet --no-cache --diff .
  files_named '*.py' ':!tests' | xargs "$venv/bin/mypy" --cache-dir build/mypy
  files_named '*.cpp' |
    xargs "$venv/bin/python" tools/dev.d/tidy.py --build build/lint --jobs "$jobs" "${scope[@]}"
  echo "tools/dev: lint passed"
}
