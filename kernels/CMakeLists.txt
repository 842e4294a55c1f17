add_library(optbench_cpu_kernels OBJECT cpu/kernel_set.cpp cpu/line_kernels.cpp
            cpu/matrix_product.cpp cpu/window.cpp)
target_link_libraries(optbench_cpu_kernels PUBLIC hwy::hwy)
# The x86 targets that are left out would cost build time and run the same instructions. SVE vectors
# cannot be members of a struct; Arm hosts use NEON.
set(left_out "HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128")
if(OPTBENCH_SANITIZE)
  # Each instrumented target takes half a minute, and all have one source. AVX2 and scalar remain.
  string(APPEND left_out "|HWY_SSE4|HWY_AVX3")
  # Poisoning each inlined vector's slot takes three quarters of the file's build.
  target_compile_options(optbench_cpu_kernels PRIVATE -fno-sanitize-address-use-after-scope)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    # Its checks of pointers come before inlining, and make the file take minutes, not seconds.
    target_compile_options(optbench_cpu_kernels PRIVATE -O2 -fno-sanitize=undefined
                           -fsanitize=shift,signed-integer-overflow,float-cast-overflow)
  endif()
endif()
target_compile_definitions(optbench_cpu_kernels PRIVATE HWY_COMPILE_ALL_ATTAINABLE
                           "HWY_DISABLED_TARGETS=(${left_out})")

if(OPTBENCH_HAS_CUDA)
  add_library(optbench_cuda_kernels OBJECT cuda/cast.cu cuda/lines.cu cuda/matrices.cu
              cuda/measure.cu cuda/norm.cu cuda/shards.cu cuda/update.cu)
  # ptxas reports any spill or local memory.
  target_compile_options(optbench_cuda_kernels PRIVATE
                         -fmad=false -ftz=false -prec-div=true -prec-sqrt=true -lineinfo
                         -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
                         $<$<BOOL:${OPTBENCH_WERROR}>:-Werror=all-warnings>)
  target_link_libraries(optbench_cuda_kernels PUBLIC CUDA::cudart_static)
endif()
