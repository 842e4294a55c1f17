cmake_minimum_required(VERSION 3.25)
project(optbench VERSION 0.1.0 LANGUAGES CXX)

set(OPTBENCH_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(OPTBENCH_CUDA_ARCHITECTURES "80;90;100" CACHE STRING "Compute capabilities to compile for")
option(OPTBENCH_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(OPTBENCH_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(OPTBENCH_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/compiler.cmake)
include(cmake/cuda.cmake)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

add_subdirectory(kernels)
add_subdirectory(lib)
add_subdirectory(tools/optbench)

if(OPTBENCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
