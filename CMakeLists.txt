cmake_minimum_required(VERSION 3.25)
project(optbench VERSION 0.1.0 LANGUAGES CXX)

set(OPTBENCH_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(OPTBENCH_CUDA_ARCHITECTURES "80;90;100" CACHE STRING "Compute capabilities to compile for")
set(OPTBENCH_MPI AUTO CACHE STRING "Build the MPI module: AUTO, ON or OFF")
option(OPTBENCH_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
set(OPTBENCH_TORCH_PYTHON "" CACHE STRING "A Python with PyTorch 2.13, for the tests of the recorder")
set(OPTBENCH_CUOBJDUMP "" CACHE STRING "A cuobjdump with nvdisasm beside it, for the test of the machine code")
option(OPTBENCH_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(OPTBENCH_BATCH "Compile several source files at a time" ON)
set(OPTBENCH_FETCH AUTO CACHE STRING "Download the libraries: AUTO (those that are missing), ON (all) or OFF")
option(OPTBENCH_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# First, so that a library that is built here does not get our warnings.
include(cmake/dependencies.cmake)
include(cmake/compiler.cmake)
include(cmake/rules.cmake)
include(cmake/cuda.cmake)
include(cmake/communicators.cmake)

add_subdirectory(kernels)
add_subdirectory(lib)
add_subdirectory(tools/optbench)
include(cmake/install.cmake)

if(OPTBENCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  # The GPU kit has the unit tests, which link these statically.
  carry_licence(googletest ${GTest_DIR}/*.cmake COMPONENT test_licences)
  carry_licence(rapidcheck ${rapidcheck_DIR}/*.cmake COMPONENT test_licences)
  add_subdirectory(examples)
  add_subdirectory(benchmarks/drift_study)
endif()
