# Each library is the system's if it has one. Otherwise a pinned release is downloaded, checked
# against its hash and linked statically. Either way, its licence is installed with the program.
include(FetchContent)
find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)

install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/bundle.cmake ALL_COMPONENTS)

# carry_licence(NAME PLACE... [COMPONENT name]) installs a library's licence with the program, or with
# another component when that is named. install_licence, in bundle.cmake, says what a place is.
function(carry_licence name)
  cmake_parse_arguments(PARSE_ARGV 1 the "" COMPONENT "")
  set(component program)
  if(the_COMPONENT)
    set(component ${the_COMPONENT} EXCLUDE_FROM_ALL)
  endif()
  install(CODE "install_licence(${name} [[${the_UNPARSED_ARGUMENTS}]])" COMPONENT ${component})
endfunction()

# find_system_library(NAME TARGET PACKAGE name [version] | MODULE name) defines TARGET, if it can, and
# sets optbench_NAME_file to a file of the system's package.
macro(find_system_library name target kind package)
  if(NOT OPTBENCH_FETCH STREQUAL "ON" AND NOT TARGET ${target})
    if(${kind} STREQUAL PACKAGE)
      find_package(${package} ${ARGN} QUIET CONFIG)
      set(optbench_${name}_file ${${package}_CONFIG})
    elseif(PKG_CONFIG_FOUND)
      pkg_check_modules(optbench_${name} QUIET IMPORTED_TARGET GLOBAL ${package})
      if(optbench_${name}_FOUND)
        add_library(${target} ALIAS PkgConfig::optbench_${name})
        pkg_get_variable(optbench_${name}_file ${optbench_${name}_MODULE_NAME} pcfiledir)
        string(APPEND optbench_${name}_file /${optbench_${name}_MODULE_NAME}.pc)
      endif()
    endif()
  endif()
endmacro()

# Unless TARGET exists: BUILT is the library's own target, and without one it is only HEADERS.
function(fetch_library name target)
  if(TARGET ${target})
    carry_licence(${name} ${optbench_${name}_file})
    return()
  elseif(NOT OPTBENCH_FETCH)
    message(FATAL_ERROR "optbench needs ${name}, which was not found; install it, or set OPTBENCH_FETCH=AUTO")
  endif()
  cmake_parse_arguments(PARSE_ARGV 2 the "" "URL;SHA256;BUILT;HEADERS" "OFF")
  string(TOUPPER ${name} upper)
  message(NOTICE "optbench: building with a pinned ${name}. With no network, install it, or unpack ${the_URL} "
                 "and set FETCHCONTENT_SOURCE_DIR_${upper}")
  # A folder with no CMakeLists.txt is only unpacked.
  FetchContent_Declare(${name} URL ${the_URL} URL_HASH SHA256=${the_SHA256} DOWNLOAD_EXTRACT_TIMESTAMP OFF
                       SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  carry_licence(${name} ${${name}_SOURCE_DIR})
  if(the_BUILT)
    foreach(switch BUILD_SHARED_LIBS BUILD_TESTING ${the_OFF})
      set(${switch} OFF)
    endforeach()
    set(CMAKE_POSITION_INDEPENDENT_CODE ON)
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
    set(CMAKE_WARN_DEPRECATED OFF)
    add_subdirectory(${${name}_SOURCE_DIR} ${${name}_BINARY_DIR} EXCLUDE_FROM_ALL SYSTEM)
  else()
    set(the_BUILT optbench_${name}_headers)
    add_library(${the_BUILT} INTERFACE)
    target_include_directories(${the_BUILT} SYSTEM INTERFACE ${${name}_SOURCE_DIR}/${the_HEADERS})
  endif()
  if(NOT TARGET ${target})
    add_library(${target} ALIAS ${the_BUILT})
  endif()
endfunction()

find_system_library(benchmark benchmark::benchmark PACKAGE benchmark 1.7)
fetch_library(benchmark benchmark::benchmark BUILT benchmark
  OFF BENCHMARK_ENABLE_TESTING BENCHMARK_ENABLE_INSTALL BENCHMARK_ENABLE_WERROR
  URL https://github.com/google/benchmark/archive/refs/tags/v1.7.1.tar.gz
  SHA256 6430e4092653380d9dc4ccb45a1e2dc9259d581f4866dc0759713126056bc1d7)

find_system_library(cli11 CLI11::CLI11 PACKAGE CLI11 2.1)
fetch_library(cli11 CLI11::CLI11 HEADERS include
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
  SHA256 26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)

find_system_library(eigen Eigen3::Eigen PACKAGE Eigen3)
fetch_library(eigen Eigen3::Eigen HEADERS .
  URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.bz2
  SHA256 b4c198460eba6f28d34894e3a5710998818515104d6e74e5cc331ce31e46e626)

find_system_library(fmt fmt::fmt PACKAGE fmt 9)
fetch_library(fmt fmt::fmt BUILT fmt
  URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
  SHA256 5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)

find_system_library(highway hwy::hwy PACKAGE hwy 1.0.3)
fetch_library(highway hwy::hwy BUILT hwy
  OFF HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS
  URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
  SHA256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)

find_system_library(json nlohmann_json::nlohmann_json PACKAGE nlohmann_json 3.10)
fetch_library(json nlohmann_json::nlohmann_json HEADERS include
  URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
  SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)

find_system_library(pugixml pugixml::pugixml PACKAGE pugixml 1.11)
fetch_library(pugixml pugixml::pugixml BUILT pugixml
  URL https://github.com/zeux/pugixml/archive/refs/tags/v1.13.tar.gz
  SHA256 5c5ad5d7caeb791420408042a7d88c2c6180781bf218feca259fd9d840a888e1)

find_system_library(rapidjson optbench::rapidjson MODULE RapidJSON>=1.1)
fetch_library(rapidjson optbench::rapidjson HEADERS include
  URL https://github.com/Tencent/rapidjson/archive/refs/tags/v1.1.0.tar.gz
  SHA256 bf7ced29704a1e696fbccf2a2b4ea068e7774fa37f6d7dd4039d0787f8bed98e)

find_system_library(re2 optbench::re2 MODULE re2)
fetch_library(re2 optbench::re2 BUILT re2 OFF RE2_BUILD_TESTING
  URL https://github.com/google/re2/archive/refs/tags/2022-06-01.tar.gz
  SHA256 f89c61410a072e5cbcf8c27e3a778da7d6fd2f2b5b1445cd4f4508bee946ab0f)

find_system_library(tomlplusplus tomlplusplus::tomlplusplus PACKAGE tomlplusplus 3.3)
fetch_library(tomlplusplus tomlplusplus::tomlplusplus HEADERS include
  URL https://github.com/marzer/tomlplusplus/archive/refs/tags/v3.4.0.tar.gz
  SHA256 8517f65938a4faae9ccf8ebb36631a38c1cadfb5efa85d9a72e15b9e97d25155)

find_system_library(utf8proc optbench::utf8proc MODULE libutf8proc)
fetch_library(utf8proc optbench::utf8proc BUILT utf8proc OFF UTF8PROC_INSTALL
  URL https://github.com/JuliaStrings/utf8proc/archive/v2.8.0.tar.gz
  SHA256 a0a60a79fe6f6d54e7d411facbfcc867a6e198608f2cd992490e46f04b1bcecc)

find_system_library(xxhash optbench::xxhash MODULE libxxhash>=0.8)
fetch_library(xxhash optbench::xxhash HEADERS .
  URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.1.tar.gz
  SHA256 3bb6b7d6f30c591dd65aaaff1c8b7a5b94d81687998ca9400082c739a690436c)
if(TARGET optbench_xxhash_headers)
  # Its one source file is also valid C++. Inlining it instead would rename the type that hasher.h declares.
  FetchContent_GetProperties(xxhash)
  add_library(optbench_xxhash STATIC ${xxhash_SOURCE_DIR}/xxhash.c)
  set_source_files_properties(${xxhash_SOURCE_DIR}/xxhash.c PROPERTIES LANGUAGE CXX)
  set_target_properties(optbench_xxhash PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(optbench_xxhash_headers INTERFACE optbench_xxhash)
endif()

find_system_library(yaml optbench::yaml MODULE yaml-0.1)
if(NOT TARGET optbench::yaml)
  enable_language(C)
endif()
fetch_library(yaml optbench::yaml BUILT yaml
  URL https://github.com/yaml/libyaml/archive/refs/tags/0.2.5.tar.gz
  SHA256 fa240dbf262be053f3898006d502d514936c818e422afdcf33921c63bed9bf2e)
