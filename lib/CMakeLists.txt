# The optimizer library but for its CUDA back end, which is chosen at link time.
add_library(optbench_optim_objects OBJECT
  core/dtype.cpp core/file.cpp core/hasher.cpp core/host.cpp core/host_memory.cpp core/hyperparameters.cpp
  core/json.cpp core/precision.cpp core/safetensors.cpp core/shape.cpp core/text.cpp
  core/thread_pool.cpp core/version.cpp
  backend/cpu_backend.cpp backend/cpu_plan.cpp
  optim/optimizer.cpp optim/parameter.cpp optim/state_access.cpp optim/state_layout.cpp)
target_link_libraries(optbench_optim_objects PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(optbench_optim_objects PUBLIC PkgConfig::xxhash)
set_property(SOURCE core/version.cpp PROPERTY COMPILE_DEFINITIONS OPTBENCH_VERSION="${PROJECT_VERSION}")

add_library(optbench_optim SHARED)
add_library(optbench::optim ALIAS optbench_optim)
target_link_libraries(optbench_optim PRIVATE optbench_optim_objects optbench_cpu_kernels)
target_include_directories(optbench_optim INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_features(optbench_optim INTERFACE cxx_std_20)
set_target_properties(optbench_optim PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
if(OPTBENCH_HAS_CUDA)
  target_sources(optbench_optim PRIVATE backend/cuda_backend.cpp backend/cuda_plan.cpp)
  target_compile_definitions(optbench_optim PRIVATE OPTBENCH_CUDA_TARGETS="${OPTBENCH_CUDA_TARGETS}")
  target_link_libraries(optbench_optim PRIVATE optbench_cuda_kernels)
else()
  target_sources(optbench_optim PRIVATE backend/no_cuda.cpp)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/embed_suites.cmake)
embed_suites(${CMAKE_CURRENT_BINARY_DIR}/built_in_suites.cpp
             quick bitwise precision drift shapes edge-values large)

# Whoever links it supplies the optimizer library; the tests have one with a stand-in for CUDA.
add_library(optbench_harness STATIC
  reference/adam.cpp reference/norm.cpp reference/random.cpp reference/rounding.cpp
  reference/stored_state.cpp
  workload/architectures.cpp workload/distributions.cpp workload/gradients.cpp
  workload/hugging_face_config.cpp workload/model.cpp workload/stored_model.cpp workload/weights.cpp
  subject/digest.cpp subject/library_subject.cpp subject/live_run.cpp subject/mirrored_backend.cpp
  subject/step.cpp
  subject/trace_format.cpp subject/trace_source.cpp subject/trace_writer.cpp
  verify/adam_bound.cpp verify/drift_check.cpp verify/findings.cpp verify/fp32_check.cpp
  verify/fp32_run.cpp verify/grad_norm_check.cpp verify/mismatches.cpp verify/movement_check.cpp
  verify/reference_check.cpp verify/step_check.cpp verify/verifier.cpp
  suite/axis.cpp suite/axis_table.cpp suite/backend_choice.cpp suite/case.cpp suite/case_result.cpp
  suite/domains.cpp suite/memory_budget.cpp suite/runner.cpp suite/selection.cpp suite/suite.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/built_in_suites.cpp
  report/case_table.cpp report/catalogue.cpp report/destination.cpp report/environment.cpp
  report/failure_text.cpp report/json_report.cpp report/terminal.cpp report/text_layout.cpp)
target_link_libraries(optbench_harness PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
set_property(SOURCE report/environment.cpp PROPERTY COMPILE_DEFINITIONS
             OPTBENCH_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
