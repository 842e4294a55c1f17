# Builds the training examples against an installed optbench.
cmake_minimum_required(VERSION 3.25)
project(optbench_consumer LANGUAGES CXX)

find_package(optbench 0.1 REQUIRED)

foreach(name train train_sharded)
  add_executable(${name} ../${name}.cpp)
  target_link_libraries(${name} PRIVATE optbench::optim)
endforeach()
