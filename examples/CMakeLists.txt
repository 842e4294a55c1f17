add_executable(optbench_example_train train.cpp)
target_link_libraries(optbench_example_train PRIVATE optbench::optim)
add_test(NAME example.train COMMAND optbench_example_train)
