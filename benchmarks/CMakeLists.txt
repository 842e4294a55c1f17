find_package(benchmark REQUIRED)

add_library(optbench_step_cases OBJECT step_cases.cpp)
target_link_libraries(optbench_step_cases PUBLIC optbench_harness optbench::optim benchmark::benchmark)

add_executable(optbench_cpu_roofline cpu_roofline.cpp)
target_link_libraries(optbench_cpu_roofline PRIVATE optbench_step_cases)

if(OPTBENCH_HAS_CUDA)
  add_executable(optbench_cuda_roofline cuda_roofline.cpp)
  target_link_libraries(optbench_cuda_roofline PRIVATE optbench_step_cases CUDA::cudart_static)
endif()
