# The optimizer library but for its CUDA back end, which is chosen at link time.
add_library(optbench_optim_objects OBJECT)
add_batch(optbench_optim_objects core)
add_batch(optbench_optim_objects backend comm EXCEPT "cuda|nccl|/mpi/")
add_batch(optbench_optim_objects optim EXCEPT /distributed/)
add_batch(optbench_optim_objects optim/distributed)
target_link_libraries(optbench_optim_objects PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(optbench_optim_objects PUBLIC optbench::xxhash optbench::re2 ${CMAKE_DL_LIBS})
target_link_libraries(optbench_optim_objects PRIVATE optbench::rapidjson)
if(OPTBENCH_SANITIZE)
  optimise_lightly(optbench_optim_objects)
  # RapidJSON 1.1.0 adds a size to its empty stack's null pointer, to see that it must allocate.
  set_property(SOURCE core/io/user_json.cpp core/io/user_text.cpp PROPERTY COMPILE_OPTIONS
               -fno-sanitize=pointer-overflow)
endif()
set_property(SOURCE core/version.cpp PROPERTY COMPILE_DEFINITIONS OPTBENCH_VERSION="${PROJECT_VERSION}")

add_library(optbench_optim SHARED)
add_library(optbench::optim ALIAS optbench_optim)
target_link_libraries(optbench_optim PRIVATE optbench_optim_objects optbench_cpu_kernels)
target_include_directories(optbench_optim INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
                           $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_compile_features(optbench_optim INTERFACE cxx_std_20)
set_target_properties(optbench_optim PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      EXPORT_NAME optim)
if(OPTBENCH_HAS_CUDA)
  target_sources(optbench_optim PRIVATE backend/cuda_backend.cpp backend/cuda_plan.cpp)
  target_compile_definitions(optbench_optim PRIVATE OPTBENCH_CUDA_TARGETS="${OPTBENCH_CUDA_TARGETS}")
  target_link_libraries(optbench_optim PRIVATE optbench_cuda_kernels)
else()
  target_sources(optbench_optim PRIVATE backend/no_cuda.cpp)
endif()

if(OPTBENCH_HAS_NCCL)
  target_sources(optbench_optim PRIVATE comm/nccl.cpp comm/nccl_functions.cpp)
  target_include_directories(optbench_optim SYSTEM PRIVATE ${OPTBENCH_NCCL_INCLUDE})
  set_property(SOURCE comm/nccl_functions.cpp PROPERTY COMPILE_DEFINITIONS
               OPTBENCH_NCCL_FOLDER="${OPTBENCH_NCCL_INCLUDE}/../lib")
else()
  target_sources(optbench_optim PRIVATE comm/no_nccl.cpp)
endif()

if(OPTBENCH_HAS_MPI)
  add_library(optbench_mpi MODULE comm/mpi/module.cpp comm/mpi/watch.cpp)
  target_link_libraries(optbench_mpi PRIVATE optbench_optim MPI::MPI_CXX fmt::fmt)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/embed_suites.cmake)
embed_suites(${CMAKE_CURRENT_BINARY_DIR}/built_in_suites.cpp
             quick bitwise precision drift shapes edge-values groups schedules scaling chained
             checkpoint fp8 convergence topology reshard formats faults faults-large large
             speed speed-peers speed-rules speed-sizes speed-many-tensors speed-topology
             speed-vs-torch speed-vs-torchao speed-vs-bitsandbytes speed-vs-deepspeed speed-vs-flashoptim)

include(${PROJECT_SOURCE_DIR}/cmake/embed_page.cmake)
embed_page(${CMAKE_CURRENT_BINARY_DIR}/page.cpp)

# The part of the harness that touches no tensor. Optimising it fully would double its build.
add_library(optbench_front OBJECT ${CMAKE_CURRENT_BINARY_DIR}/built_in_suites.cpp
            ${CMAKE_CURRENT_BINARY_DIR}/page.cpp)
foreach(floor suite import run)
  add_batch(optbench_front ${floor})
endforeach()
add_batch(optbench_front report EXCEPT "/(terminal|export)/")
add_batch(optbench_front report/terminal report/export)
target_link_libraries(optbench_front PRIVATE fmt::fmt nlohmann_json::nlohmann_json optbench::re2 optbench::yaml
                      optbench::utf8proc pugixml::pugixml tomlplusplus::tomlplusplus)
optimise_lightly(optbench_front)

# Whoever links it supplies the optimizer library; the tests have one with a stand-in for CUDA.
add_library(optbench_harness STATIC $<TARGET_OBJECTS:optbench_front>)
foreach(floor workload step subject advise)
  add_batch(optbench_harness ${floor})
endforeach()
add_batch(optbench_harness reference bench)
add_batch(optbench_harness verify EXCEPT "/(checkpoint|checks|gradient|matrix)/")
add_batch(optbench_harness verify/checkpoint)
add_batch(optbench_harness verify/matrix)
add_batch(optbench_harness verify/gradient)
add_batch(optbench_harness verify/checks EXCEPT /trace/)
add_batch(optbench_harness verify/checks/trace)
target_link_libraries(optbench_harness PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(optbench_harness PRIVATE Eigen3::Eigen optbench::re2 hwy::hwy benchmark::benchmark
                      optbench::yaml optbench::utf8proc pugixml::pugixml tomlplusplus::tomlplusplus)
# Highway includes it once for each target.
set_property(SOURCE bench/stream_walk.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE report/environment.cpp PROPERTY COMPILE_DEFINITIONS
             OPTBENCH_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

if(OPTBENCH_HAS_FUZZER)
  # Edges only: tracing each comparison would slow the other tests, and a dictionary serves instead.
  foreach(target optbench_optim_objects optbench_front optbench_harness)
    target_compile_options(${target} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
  endforeach()
endif()
