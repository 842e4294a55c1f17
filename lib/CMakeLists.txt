# The optimizer library but for its CUDA back end, which is chosen at link time.
add_library(optbench_optim_objects OBJECT
  core/dtype.cpp core/file.cpp core/fp8_recipe.cpp core/group_json.cpp core/hasher.cpp core/host.cpp
  core/host_memory.cpp core/hyperparameters.cpp core/installation.cpp core/json.cpp
  core/loss_scaling.cpp core/name_pattern.cpp core/pickles.cpp
  core/precision.cpp core/safetensors.cpp core/schedule.cpp core/shape.cpp core/tensor_shard.cpp core/text.cpp
  core/thread_pool.cpp core/user_text.cpp core/version.cpp
  backend/cpu_backend.cpp backend/cpu_casts.cpp backend/cpu_plan.cpp backend/cpu_shards.cpp
  optim/checkpoint_file.cpp optim/coefficients.cpp optim/engine.cpp optim/grouping.cpp
  optim/optimizer.cpp optim/parameter.cpp optim/reload.cpp optim/saved_state.cpp optim/scheduler.cpp
  optim/progress_metadata.cpp optim/state_access.cpp optim/state_arrays.cpp optim/state_layout.cpp
  comm/communicator.cpp comm/host_values.cpp comm/meeting_place.cpp comm/mesh.cpp comm/mpi.cpp
  comm/process_groups.cpp comm/staged.cpp comm/threads.cpp
  optim/distributed/buffer_layout.cpp optim/distributed/fp8_shards.cpp
  optim/distributed/global_norm.cpp optim/distributed/gradient_finaliser.cpp
  optim/distributed/group_sum.cpp optim/distributed/optimizer.cpp
  optim/distributed/rank_buffers.cpp optim/distributed/rank_cost.cpp optim/distributed/reshard.cpp
  optim/distributed/sharded_files.cpp optim/distributed/sharded_state.cpp
  optim/distributed/rank_agreement.cpp optim/distributed/sharded_transfer.cpp)
target_link_libraries(optbench_optim_objects PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(optbench_optim_objects PUBLIC optbench::xxhash optbench::re2 ${CMAKE_DL_LIBS})
compile_in_batches(optbench_optim_objects 14)
if(OPTBENCH_SANITIZE)
  optimise_lightly(optbench_optim_objects)
endif()
set_property(SOURCE core/version.cpp PROPERTY COMPILE_DEFINITIONS OPTBENCH_VERSION="${PROJECT_VERSION}")

add_library(optbench_optim SHARED)
add_library(optbench::optim ALIAS optbench_optim)
target_link_libraries(optbench_optim PRIVATE optbench_optim_objects optbench_cpu_kernels)
target_include_directories(optbench_optim INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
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
             speed speed-peers speed-sizes speed-many-tensors speed-topology)

include(${PROJECT_SOURCE_DIR}/cmake/embed_page.cmake)
embed_page(${CMAKE_CURRENT_BINARY_DIR}/page.cpp)

# The part of the harness that touches no tensor. Optimising it fully would double its build.
add_library(optbench_front OBJECT
  suite/axis.cpp suite/axis_table.cpp suite/backend_choice.cpp suite/bench_runner.cpp suite/case.cpp
  suite/case_config.cpp suite/case_judging.cpp suite/case_plan.cpp
  suite/case_result.cpp suite/case_workload.cpp suite/comma_lists.cpp
  suite/domains.cpp suite/drift_probe.cpp suite/drift_verdict.cpp
  suite/foreign_case.cpp suite/format_axes.cpp suite/job.cpp suite/layout_cost.cpp
  suite/list_domains.cpp suite/memory_budget.cpp suite/one_rank_case.cpp suite/planting.cpp
  suite/rank_case.cpp suite/rank_setup.cpp suite/recipe_axes.cpp suite/replay_case.cpp
  suite/runner.cpp suite/scope.cpp suite/selection.cpp suite/shard.cpp suite/side_by_side.cpp suite/subject_axes.cpp
  suite/suite.cpp suite/timed_case.cpp suite/timed_checks.cpp suite/timed_field.cpp
  suite/timed_rank.cpp suite/timed_threads.cpp suite/topology_axes.cpp suite/topology_plan.cpp
  suite/trace_case.cpp
  suite/recipes/answers.cpp suite/recipes/argument_settings.cpp suite/recipes/deepspeed.cpp
  suite/recipes/draft.cpp suite/recipes/imported_recipe.cpp suite/recipes/megatron_core.cpp
  suite/recipes/megatron_front_ends.cpp suite/recipes/megatron_model.cpp
  suite/recipes/nested_settings.cpp suite/recipes/settings.cpp suite/recipes/shell_arithmetic.cpp
  suite/recipes/shell_commands.cpp
  suite/recipes/shell_launch.cpp suite/recipes/shell_conditions.cpp suite/recipes/shell_expansion.cpp
  suite/recipes/shell_interpreter.cpp suite/recipes/shell_script.cpp suite/recipes/shell_syntax.cpp
  suite/recipes/shell_tokens.cpp suite/recipes/shell_variables.cpp suite/recipes/stand_ins.cpp
  suite/recipes/yaml.cpp
  report/case_matching.cpp report/case_table.cpp report/catalogue.cpp report/comparison.cpp
  report/comparison_text.cpp report/csv.cpp report/destination.cpp report/environment.cpp
  report/escapes.cpp report/failure_text.cpp report/fault_table.cpp report/format_ranking.cpp
  report/group_listing.cpp report/html.cpp report/journal.cpp report/json_report.cpp report/junit.cpp
  report/merge.cpp report/plan_report.cpp report/recipe_report.cpp report/report_keeper.cpp
  report/run_key.cpp
  report/saved_report.cpp report/speed_verdict.cpp report/terminal.cpp report/text_layout.cpp
  report/timing_json.cpp report/timing_text.cpp report/trace_text.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/built_in_suites.cpp ${CMAKE_CURRENT_BINARY_DIR}/page.cpp)
target_link_libraries(optbench_front PRIVATE fmt::fmt nlohmann_json::nlohmann_json optbench::re2 optbench::yaml)
optimise_lightly(optbench_front)
compile_in_batches(optbench_front 24)

# Whoever links it supplies the optimizer library; the tests have one with a stand-in for CUDA.
add_library(optbench_harness STATIC $<TARGET_OBJECTS:optbench_front>
  reference/controller.cpp reference/fp8.cpp reference/grouping.cpp reference/norm.cpp
  reference/random.cpp reference/rounding.cpp reference/stored_state.cpp reference/update_rules.cpp
  workload/architectures.cpp workload/distributions.cpp workload/gradient_tree.cpp
  workload/gradients.cpp workload/hugging_face_config.cpp workload/mlp.cpp workload/model.cpp
  workload/networks.cpp workload/parallel_roles.cpp workload/partition.cpp workload/stored_model.cpp
  workload/weights.cpp
  subject/child_process.cpp subject/code_stamps.cpp
  subject/declared_formats.cpp subject/digest.cpp subject/extent.cpp
  subject/faults/arithmetic_faults.cpp subject/faults/control_faults.cpp subject/faults/fault.cpp
  subject/faults/library_faults.cpp subject/foreign_subject.cpp subject/holdings.cpp
  subject/host_subject.cpp subject/library_subject.cpp subject/live_run.cpp
  subject/mirrored_backend.cpp subject/one_rank_run.cpp subject/python_subject.cpp
  subject/rank_run.cpp subject/rank_subject.cpp subject/replay.cpp subject/scalar_subject.cpp
  subject/step.cpp subject/step_gradients.cpp subject/step_times.cpp subject/topology.cpp
  subject/trace.cpp subject/trace_file.cpp subject/trace_format.cpp subject/trace_source.cpp
  subject/trace_writer.cpp subject/training_baselines.cpp subject/variants.cpp
  subject/fingerprint.cpp subject/job_facts.cpp subject/job_history.cpp subject/job_log.cpp
  verify/allowances.cpp verify/block_check.cpp verify/divergence_check.cpp verify/job_faults.cpp
  verify/log_check.cpp verify/lost_update_check.cpp verify/restart_check.cpp
  verify/restored_schedule.cpp verify/restored_state.cpp verify/schedule_continuity.cpp
  verify/stall_check.cpp verify/term_visibility.cpp
  verify/continuity_check.cpp verify/convergence_check.cpp verify/diagnosis.cpp
  verify/drift_causes.cpp verify/drift_check.cpp
  verify/evidence.cpp verify/findings.cpp verify/first_step_checks.cpp
  verify/fitting.cpp verify/foreign_norm_check.cpp
  verify/formula_match.cpp verify/fp32_check.cpp verify/fp32_run.cpp verify/guess.cpp
  verify/hazards.cpp verify/known_causes.cpp verify/layout_causes.cpp
  verify/logical_norm.cpp verify/mismatches.cpp
  verify/movement_check.cpp verify/norm_verdict.cpp verify/param_cast.cpp verify/reference_check.cpp
  verify/replicas_check.cpp verify/reshard_check.cpp verify/resume_check.cpp verify/rounding_check.cpp
  verify/saved_comparison.cpp verify/settings_check.cpp
  verify/slice_judge.cpp verify/step_bound.cpp verify/step_check.cpp
  verify/storage_bound.cpp verify/topology_check.cpp verify/trace_diff.cpp verify/trace_norm_check.cpp
  verify/trace_replicas_check.cpp verify/trace_verifier.cpp verify/verifier.cpp
  bench/calibration.cpp bench/memory_gauge.cpp bench/roofline.cpp bench/rounds.cpp bench/slowdown.cpp
  bench/statistics.cpp bench/stream_walk.cpp bench/throttling.cpp bench/timing.cpp bench/traffic.cpp)
target_link_libraries(optbench_harness PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(optbench_harness PRIVATE Eigen3::Eigen optbench::re2 hwy::hwy benchmark::benchmark
                      optbench::yaml)
# Highway includes it once for each target.
set_property(SOURCE bench/stream_walk.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
compile_in_batches(optbench_harness 20)
set_property(SOURCE report/environment.cpp PROPERTY COMPILE_DEFINITIONS
             OPTBENCH_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

if(OPTBENCH_HAS_FUZZER)
  # Edges only: tracing each comparison would slow the other tests, and a dictionary serves instead.
  foreach(target optbench_optim_objects optbench_front optbench_harness)
    target_compile_options(${target} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
  endforeach()
endif()
