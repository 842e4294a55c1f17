# Writes a source file that defines lib/report/export/page.h from lib/report/export/page.
function(embed_page output)
  set(script "")
  foreach(name style.css elements.js charts.js sections.js timeline.js checkpoint.js matrix.js main.js)
    set(path ${PROJECT_SOURCE_DIR}/lib/report/export/page/${name})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    if(name STREQUAL style.css)
      set(style "${text}")
    else()
      string(APPEND script "${text}\n")
    endif()
  endforeach()
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "lib/report/export/page.h"

std::string_view optbench::report::page_style() { return R"page(@style@)page"; }
std::string_view optbench::report::page_script() { return R"page(@script@)page"; }
]])
endfunction()
