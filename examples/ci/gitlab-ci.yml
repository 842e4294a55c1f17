# Include it from .gitlab-ci.yml, in a repository that has optbench at ./optbench and a baseline as
# for github-actions.yml.
stages: [build, sweep, gate]

default:
  image: debian:12

variables:
  GIT_SUBMODULE_STRATEGY: recursive

.with-optbench:
  before_script:
    - mkdir tool && tar -xf optbench/build/optbench-*.tar.gz -C tool --strip-components 1
    - export PATH="$PWD/tool/bin:$PATH"

build:
  stage: build
  script: optbench/tools/dev tarball
  artifacts:
    paths: [optbench/build/optbench-*.tar.gz]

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
