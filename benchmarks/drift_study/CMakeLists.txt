add_library(flat_adam MODULE flat_adam.cpp)
target_link_libraries(flat_adam PRIVATE optbench_harness optbench::optim)
set_target_properties(flat_adam PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
