# Writes a source file that defines built_in_suites() from suites/NAME.jsonc, for each NAME given.
function(embed_suites output)
  set(entries "")
  foreach(name IN LISTS ARGN)
    set(path ${PROJECT_SOURCE_DIR}/suites/${name}.jsonc)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"suite(${text})suite\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "lib/suite/suite.h"

std::span<const optbench::suite::BuiltInSuite> optbench::suite::built_in_suites() {
  static constexpr BuiltInSuite kSuites[] = {
@entries@  };
  return kSuites;
}
]])
endfunction()
