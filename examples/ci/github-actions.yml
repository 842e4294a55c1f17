# Copy to .github/workflows/optimizer.yml, in a repository that has optbench at ./optbench. Make the
# baseline once, and commit it:
#   optbench run quick precision --json whole.json && optbench report whole.json --brief baseline.json
name: optimizer

on: [pull_request]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - run: optbench/tools/dev tarball
      - uses: actions/upload-artifact@v4
        with:
          name: optbench
          path: optbench/build/optbench-*.tar.gz

  sweep:
    needs: build
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: optbench
      - run: tar -xf optbench-*.tar.gz --strip-components 1
      - run: bin/optbench run quick precision --jobs 4 --shard ${{ matrix.shard }}/4 --json shard-${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shard-*.json

  gate:
    needs: sweep
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: tar -xf optbench-*.tar.gz --strip-components 1
      - name: Merge the shards, and compare them with the baseline
        run: bin/optbench report shard-*.json --baseline baseline.json --json whole.json --html report.html
      - name: Show the comparison
        if: ${{ !cancelled() }}
        run: bin/optbench compare baseline.json whole.json --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.html
