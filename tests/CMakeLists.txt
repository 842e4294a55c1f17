find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

# Test code need not be fast, and optimising it would double the build.
add_compile_options(-O0)

add_library(optbench_test_support OBJECT support/run_case.cpp backend/conformance_test.cpp
            backend/every_rule_test.cpp backend/matrices_test.cpp backend/adafactor_test.cpp
            backend/codebook_test.cpp comm/nccl_gpu_test.cpp)
target_link_libraries(optbench_test_support PUBLIC optbench_harness GTest::gmock_main rapidcheck)
set_property(SOURCE backend/codebook_test.cpp PROPERTY COMPILE_DEFINITIONS
             OPTBENCH_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

add_executable(optbench_tests
  backend/real_targets.cpp comm/groups_test.cpp comm/threads_test.cpp optim/distributed_test.cpp
  optim/sharded_checkpoint_test.cpp suite/layouts_test.cpp verify/rank_checks_test.cpp
  core/files_test.cpp core/host_test.cpp core/specs_test.cpp kernels/codecs_test.cpp
  kernels/draws_test.cpp kernels/exact_sum_test.cpp optim/optimizer_test.cpp optim/peers_test.cpp optim/rules_test.cpp
  optim/muon_test.cpp optim/state_test.cpp report/text_test.cpp subject/trace_test.cpp
  suite/selection_test.cpp verify/step_bound_test.cpp verify/checks_test.cpp
  workload/gradients_test.cpp workload/model_test.cpp workload/networks_test.cpp
  bench/figures_test.cpp bench/slowdown_test.cpp suite/bench_test.cpp core/matrix_layout_test.cpp
  verify/checkpoint_health_test.cpp verify/checkpoint_diff_test.cpp subject/own_checkpoint_test.cpp)
target_link_libraries(optbench_tests PRIVATE optbench_test_support optbench::optim)
compile_in_batches(optbench_tests 6)
target_compile_definitions(optbench_tests PRIVATE OPTBENCH_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data"
                           OPTBENCH_STAND_IN_NVML="$<TARGET_FILE:optbench_stand_in_nvml>")
# In a folder that nothing searches: the test loads it by its path, and it then answers to its name.
add_library(optbench_stand_in_nvml SHARED bench/stand_in_nvml.cpp)
set_target_properties(optbench_stand_in_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand_in)
add_dependencies(optbench_tests optbench_stand_in_nvml)
if(OPTBENCH_HAS_CUDA)
  target_sources(optbench_tests PRIVATE backend/cublas_declarations_test.cpp kernels/cuda_conversions_test.cpp)
  target_link_libraries(optbench_tests PRIVATE CUDA::toolkit)
  set_property(SOURCE kernels/cuda_conversions_test.cpp PROPERTY COMPILE_OPTIONS -O2)
  set_property(SOURCE backend/cublas_declarations_test.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# The CUDA back end, its kernels and the NCCL communicator, compiled for the host. It needs no toolkit.
add_executable(optbench_stand_in_tests
  backend/stand_in_test.cpp backend/stand_in/fibers.cpp backend/stand_in/kernels.cpp
  backend/stand_in/runtime.cpp ../lib/backend/cuda_backend.cpp ../lib/backend/cuda_plan.cpp
  backend/device_memory_test.cpp comm/nccl_test.cpp backend/stand_in/nccl.cpp ../lib/comm/nccl.cpp)
target_include_directories(optbench_stand_in_tests BEFORE PRIVATE backend/stand_in)
target_compile_definitions(optbench_stand_in_tests PRIVATE OPTBENCH_CUDA_TARGETS="the host")
target_link_libraries(optbench_stand_in_tests PRIVATE optbench_test_support optbench_optim_objects
                      optbench_cpu_kernels)
set_property(SOURCE backend/stand_in/kernels.cpp PROPERTY COMPILE_OPTIONS -Og -fno-strict-aliasing)

set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
gtest_discover_tests(optbench_tests ${discovery} TEST_FILTER "-Full*")
gtest_discover_tests(optbench_stand_in_tests ${discovery})

# The thread communicator alone is small enough to build once more, under ThreadSanitizer.
if(NOT OPTBENCH_SANITIZE)
  add_executable(optbench_race_tests comm/threads_test.cpp ../lib/comm/communicator.cpp
                 ../lib/comm/host_values.cpp ../lib/comm/rendezvous.cpp ../lib/comm/threads.cpp)
  compile_in_batches(optbench_race_tests 5)
  target_compile_options(optbench_race_tests PRIVATE -fsanitize=thread)
  target_link_options(optbench_race_tests PRIVATE -fsanitize=thread)
  target_link_libraries(optbench_race_tests PRIVATE optbench_cpu_kernels GTest::gmock_main fmt::fmt Threads::Threads)
  # GCC's runtime cannot map its shadow where the kernel randomises addresses widely.
  add_test(NAME ThreadsUnderTsan COMMAND sh -c "setarch -R true && exec setarch -R \"$0\" || exec \"$0\""
           $<TARGET_FILE:optbench_race_tests>)

  add_executable(optbench_allocation_tests optim/allocation_test.cpp)
  target_link_libraries(optbench_allocation_tests PRIVATE optbench::optim GTest::gmock_main)
  gtest_discover_tests(optbench_allocation_tests ${discovery})
endif()

if(OPTBENCH_HAS_CUDA)
  add_test(NAME EveryFloatAgainstCuda COMMAND optbench_tests --gtest_filter=Full*)
  set_tests_properties(EveryFloatAgainstCuda PROPERTIES LABELS full)
endif()

add_executable(optbench_fuzz EXCLUDE_FROM_ALL fuzz/readers.cpp)
target_link_libraries(optbench_fuzz PRIVATE optbench_harness optbench::optim)
target_compile_definitions(optbench_fuzz PRIVATE OPTBENCH_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
if(OPTBENCH_HAS_FUZZER)
  set_target_properties(optbench_fuzz PROPERTIES EXCLUDE_FROM_ALL OFF)
  target_link_options(optbench_fuzz PRIVATE -fsanitize=fuzzer)
  foreach(reader safetensors config trace log passes checkpoint manifest suite script recipe toml report)
    # Each input of these three is a whole trace, which takes ten times as long to judge.
    set(runs 2000)
    if(reader MATCHES "^(trace|log|passes)$")
      set(runs 600)
    endif()
    add_test(NAME fuzz.${reader} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/fuzz/fuzz.py
             $<TARGET_FILE:optbench_fuzz> ${reader} -seed=1 -runs=${runs})
  endforeach()
endif()

# Tests run side by side, so PyTorch's threads would only wait for one another.
function(add_test_in interpreter name)
  add_test(NAME cli.${name} COMMAND ${interpreter} -B -m unittest test_${name}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/cli)
  set(modules ${PROJECT_SOURCE_DIR}/tools/python:${CMAKE_CURRENT_SOURCE_DIR}/cli/pytorch)
  string(APPEND modules :${CMAKE_CURRENT_SOURCE_DIR}/cli/models)
  string(APPEND modules :${CMAKE_CURRENT_SOURCE_DIR}/cli/rules :${CMAKE_CURRENT_SOURCE_DIR}/cli/checkpoints)
  string(APPEND modules :${CMAKE_CURRENT_SOURCE_DIR}/cli/kit :${CMAKE_CURRENT_SOURCE_DIR}/cli/recipes)
  set_tests_properties(cli.${name} PROPERTIES ${ARGN} ENVIRONMENT
    "OPTBENCH=$<TARGET_FILE:optbench>;PYTHONPATH=${modules};OMP_NUM_THREADS=1")
endfunction()

function(add_python_test name)
  add_test_in(Python3::Interpreter ${name} ${ARGN})
endfunction()

# The sanitizers' build runs these only under --full.
foreach(name commands reports check check_ranks check_input causes diff replay faults
             from_script from_documents from_rules from_frameworks saved_files completion layers watch advise)
  add_python_test(${name} LABELS cli)
endforeach()
foreach(name docs trace_schemas bench compare drift sweeps exports limits timeline gpu_kit)
  add_python_test(${name} LABELS suite)
endforeach()
add_python_test(page LABELS full)
add_library(spoilt_kernel MODULE gate/spoilt_kernel.cpp)
set_target_properties(spoilt_kernel PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
if(OPTBENCH_HAS_CUDA AND OPTBENCH_CUOBJDUMP AND 90 IN_LIST OPTBENCH_CUDA_ARCHITECTURES)
  add_python_test(machine_code ENVIRONMENT_MODIFICATION CUOBJDUMP=set:${OPTBENCH_CUOBJDUMP})
elseif(OPTBENCH_HAS_CUDA)
  message(STATUS "The machine code is not checked: that needs sm_90 and OPTBENCH_CUOBJDUMP")
endif()
add_python_test(layouts LABELS suite RUN_SERIAL ON)
add_python_test(lost_ranks LABELS suite RUN_SERIAL ON)
add_python_test(two_hosts LABELS full RUN_SERIAL ON)
add_python_test(real_model LABELS full RUN_SERIAL ON)

if(OPTBENCH_TORCH_PYTHON)
  foreach(name recorder recorder_clipping recorder_faults recorder_restarts recorder_resumes
               recorder_ranks recorder_nvidia subject_endings subject_settings bench_peers lion
               gradient gradient_ranks attaching trainers watch_command diff_jobs deepspeed
               elementwise unknown_rules adafactor_and_lamb muon muon_subjects any_model)
    add_test_in(${OPTBENCH_TORCH_PYTHON} ${name} LABELS suite)
  endforeach()
  execute_process(COMMAND ${OPTBENCH_TORCH_PYTHON} -c "import sys; sys.exit(sys.version_info < (3, 12))"
                  RESULT_VARIABLE is_too_old_for_megatron)
  if(is_too_old_for_megatron)
    message(STATUS "Megatron Core is not tested: it needs Python 3.12")
  else()
    add_test_in(${OPTBENCH_TORCH_PYTHON} megatron LABELS suite)
    add_test_in(${OPTBENCH_TORCH_PYTHON} muon_megatron LABELS suite)
    add_test_in(${OPTBENCH_TORCH_PYTHON} saved_by_megatron LABELS suite)
    foreach(name megatron_layouts muon_layouts saved_megatron_layouts from_packages)
      add_test_in(${OPTBENCH_TORCH_PYTHON} ${name} LABELS full)
    endforeach()
  endif()
  foreach(name saved_by_torch saved_by_trainers saved_by_dcp saved_by_deepspeed checkpoint_commands)
    add_test_in(${OPTBENCH_TORCH_PYTHON} ${name} LABELS suite)
  endforeach()
  foreach(name rule_inference saved_low_bit saved_trainer_options saved_deepspeed_options
               real_runs model_plans)
    add_test_in(${OPTBENCH_TORCH_PYTHON} ${name} LABELS full)
  endforeach()
  # The longest start first, so that no core is left idle at the end.
  foreach(name subjects doc_commands)
    add_test_in(${OPTBENCH_TORCH_PYTHON} ${name} LABELS suite COST 2000)
  endforeach()
  foreach(name low_bit torchao_state new_rule fine_tune trainer_options deepspeed_options rule_packages
               advise_checkpoints muon_deepspeed muon_fine_tune drift_study compiled_peers)
    add_test_in(${OPTBENCH_TORCH_PYTHON} ${name} LABELS full)
  endforeach()
  add_python_test(install LABELS full RUN_SERIAL ON TIMEOUT 7200
                  ENVIRONMENT_MODIFICATION OPTBENCH_TORCH_PYTHON=set:${OPTBENCH_TORCH_PYTHON})
else()
  message(STATUS "The recorder is not tested: OPTBENCH_TORCH_PYTHON names no Python with PyTorch")
endif()

# Each is gated on its baseline, and leaves in reports/ what `tools/dev baselines` takes.
function(add_suite_test name)
  cmake_parse_arguments(PARSE_ARGV 1 suite "" "" "FLAGS;PROPERTIES")
  add_test(NAME suite.${name} COMMAND optbench run ${name} ${suite_FLAGS} --backend cpu --json reports/${name}.json
           --baseline ${PROJECT_SOURCE_DIR}/results/baselines/${name}.json)
  set_tests_properties(suite.${name} PROPERTIES LABELS suite ${suite_PROPERTIES})
endfunction()

# A long sweep is whole only under the label `full`. The usual run has one of its shards, gated on
# the same baseline. A prime count of shards gives each a mix of every axis's values.
function(add_long_suite_test name shard)
  add_suite_test(${name} FLAGS ${ARGN} PROPERTIES LABELS full)
  add_test(NAME shard.${name} COMMAND optbench run ${name} ${ARGN} --backend cpu --shard ${shard}
           --json shards/${name}.json --baseline ${PROJECT_SOURCE_DIR}/results/baselines/${name}.json)
  set_tests_properties(shard.${name} PROPERTIES LABELS suite COST 1000)
endfunction()

# Their models are too small to keep two threads busy, so they run beside other tests. Over thousands
# of steps, the step bound takes half of the time and adds little to the reference.
add_long_suite_test(drift 3/13 --threads 1 --checks reference,drift)
add_long_suite_test(precision 1/7 --threads 1)
add_long_suite_test(bitwise 2/3 --threads 1)
foreach(name convergence edge-values groups schedules scaling chained checkpoint fp8)
  add_suite_test(${name} FLAGS --threads 1)
endforeach()
# These keep every core, so that the baselines also gate work that is split between threads.
foreach(name quick shapes reshard)
  add_suite_test(${name} PROPERTIES RUN_SERIAL ON)
endforeach()

foreach(name drift faults-large large)
  add_test(NAME whole.${name} COMMAND optbench run ${name} --json ${name}.json)
  set_tests_properties(whole.${name} PROPERTIES LABELS full RUN_SERIAL ON)
endforeach()
