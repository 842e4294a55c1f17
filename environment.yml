# Everything that the CPU build needs, with no root. docs/install.md has the commands.
name: optbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - cmake>=3.25
  - ninja
  - pkg-config
  - benchmark
  - cli11
  - eigen
  - fmt
  - libhwy
  - libutf8proc
  - nlohmann_json
  - pugixml
  - rapidjson
  - re2
  - tomlplusplus
  - xxhash
  - yaml
