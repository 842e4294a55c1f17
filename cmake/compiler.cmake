set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# A program's search path then serves its libraries' dependencies too, which the GPU kit needs.
add_link_options($<HOST_LINK:LINKER:--disable-new-dtags>)

if(CMAKE_CXX_FLAGS MATCHES "-Ofast|-ffast-math|-ffinite-math-only|-funsafe-math-optimizations")
  message(FATAL_ERROR "optbench needs IEEE arithmetic: remove fast math from CXXFLAGS")
endif()

# Contraction would change the bits. The other two only let plain loops be vectorised.
set(optbench_cxx_options
    -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-semantic-interposition
    -Wall -Wextra -Wpedantic -Wshadow -Wnon-virtual-dtor)
if(OPTBENCH_WERROR)
  list(APPEND optbench_cxx_options -Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC bug 105329: false reports from inside std::string.
  list(APPEND optbench_cxx_options -Wno-restrict)
endif()
if(OPTBENCH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    set(OPTBENCH_HAS_FUZZER ON)
  endif()
  list(APPEND optbench_cxx_options ${sanitizers} -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${optbench_cxx_options}>")
include_directories(${PROJECT_SOURCE_DIR})

# Most of a file's time goes into library headers and their templates, which a batch compiles once.
# So private names must differ within a target's namespace.
function(compile_in_batches target size)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${OPTBENCH_BATCH} UNITY_BUILD_BATCH_SIZE ${size})
endfunction()

# add_batch(TARGET FOLDER... [EXCEPT REGEX]) adds every source under the folders, as one batch.
function(add_batch target)
  cmake_parse_arguments(PARSE_ARGV 1 batch "" EXCEPT "")
  list(TRANSFORM batch_UNPARSED_ARGUMENTS APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  if(batch_EXCEPT)
    list(FILTER sources EXCLUDE REGEX ${batch_EXCEPT})
  endif()
  target_sources(${target} PRIVATE ${sources})
  string(MAKE_C_IDENTIFIER "${batch_UNPARSED_ARGUMENTS}" name)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${OPTBENCH_BATCH} UNITY_BUILD_MODE GROUP)
endfunction()

# For code that touches few tensors. Under the sanitizers, even -Og makes it five times as slow to build.
function(optimise_lightly target)
  target_compile_options(${target} PRIVATE $<IF:$<BOOL:${OPTBENCH_SANITIZE}>,-O0,-Og>)
endfunction()
