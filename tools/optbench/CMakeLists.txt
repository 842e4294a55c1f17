add_executable(optbench info.cpp list.cpp main.cpp plan.cpp run.cpp)
target_link_libraries(optbench PRIVATE optbench_harness optbench::optim CLI11::CLI11)
compile_in_batches(optbench 5)
# Parsing arguments needs no speed, and optimising CLI11 takes half a minute.
set_property(SOURCE main.cpp PROPERTY COMPILE_OPTIONS -O0)
if(OPTBENCH_HAS_MPI)
  add_dependencies(optbench optbench_mpi)
endif()
