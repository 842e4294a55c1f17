// Users' text, as text in each format. All start from `printable`, so none has a line break.
#pragma once

#include <string>
#include <string_view>

namespace optbench::report {

// For an element or an attribute.
std::string xml_text(std::string_view text);
// These two are for a cell of a table. Neither makes a link or a mention.
std::string markdown_text(std::string_view text);
std::string markdown_code(std::string_view text);
// A spreadsheet takes it for no formula.
std::string csv_text(std::string_view text);

}  // namespace optbench::report
