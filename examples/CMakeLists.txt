foreach(name train train_sharded)
  add_executable(optbench_example_${name} ${name}.cpp)
  target_link_libraries(optbench_example_${name} PRIVATE optbench::optim)
  add_test(NAME example.${name} COMMAND optbench_example_${name})
endforeach()

add_executable(optbench_example_own_kernel own_kernel.cpp)
target_link_libraries(optbench_example_own_kernel PRIVATE optbench::cli)
add_test(NAME example.own_kernel COMMAND optbench_example_own_kernel run groups scaling checkpoint
         --subject mine --params-dtype fp32 --model 1000+30x7 --json own_kernel.json)
