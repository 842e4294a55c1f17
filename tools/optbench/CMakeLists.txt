# The whole command line, main included, for a program that adds subjects of its own.
add_library(optbench_cli OBJECT)
add_batch(optbench_cli .)
add_library(optbench::cli ALIAS optbench_cli)
target_link_libraries(optbench_cli PUBLIC optbench_harness optbench::optim PRIVATE CLI11::CLI11)
# Optimising CLI11 further takes half a minute. But the linker keeps this target's copy of each template,
# so with no optimisation at all, reading a report would take twice as long.
optimise_lightly(optbench_cli)

add_executable(optbench)
target_link_libraries(optbench PRIVATE optbench::cli)
if(OPTBENCH_HAS_MPI)
  add_dependencies(optbench optbench_mpi)
endif()

# The program looks for its Python package in ../lib/python.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/python)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/tools/python/optbench ${PROJECT_BINARY_DIR}/lib/python/optbench SYMBOLIC)
