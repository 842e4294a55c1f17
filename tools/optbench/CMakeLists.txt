# The whole command line, main included, for a program that adds subjects of its own.
add_library(optbench_cli OBJECT bench.cpp check.cpp diff.cpp info.cpp list.cpp main.cpp output.cpp
            plan.cpp run.cpp session.cpp)
add_library(optbench::cli ALIAS optbench_cli)
target_link_libraries(optbench_cli PUBLIC optbench_harness optbench::optim PRIVATE CLI11::CLI11)
compile_in_batches(optbench_cli 10)
# Parsing arguments needs no speed, and optimising CLI11 takes half a minute.
set_property(SOURCE main.cpp PROPERTY COMPILE_OPTIONS -O0)

add_executable(optbench)
target_link_libraries(optbench PRIVATE optbench::cli)
if(OPTBENCH_HAS_MPI)
  add_dependencies(optbench optbench_mpi)
endif()

# The program looks for its Python package in ../lib/python.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/python)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/tools/python/optbench ${PROJECT_BINARY_DIR}/lib/python/optbench SYMBOLIC)
