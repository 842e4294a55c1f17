# Include it from .gitlab-ci.yml, in a repository that has optbench at ./optbench and a baseline as
# for github-actions.yml.
stages: [build, sweep, gate]

default:
  image: debian:12

variables:
  GIT_SUBMODULE_STRATEGY: recursive

.with-optbench:
  before_script:
    - apt-get update && apt-get install -y libbenchmark-dev libfmt-dev libhwy-dev libre2-dev
    - export PATH="$PWD/optbench/build/bin:$PATH"

build:
  stage: build
  script: optbench/tools/dev build
  artifacts:
    paths: [optbench/build/bin, optbench/build/lib/*.so*]

sweep:
  extends: .with-optbench
  stage: sweep
  parallel: 4
  script: optbench run quick precision --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --json "shard-$CI_NODE_INDEX.json"
  artifacts:
    when: always
    paths: [shard-*.json]

gate:
  extends: .with-optbench
  stage: gate
  when: always
  script: optbench report shard-*.json --baseline baseline.json --junit junit.xml --html report.html
  artifacts:
    when: always
    expose_as: optbench report
    paths: [report.html]
    reports:
      junit: junit.xml
