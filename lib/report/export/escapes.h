// Keeps users' text from acting as markup in an exported report. Each function first applies
// `printable`, so no result has a line break or a control character.
#pragma once

#include <string>
#include <string_view>

namespace optbench::report {

// Only characters that an XML document may hold. The XML writer escapes the markup among them.
std::string xml_characters(std::string_view text);
// For a cell of a Markdown table, as prose or as code. Neither becomes a link or a mention.
std::string markdown_text(std::string_view text);
std::string markdown_code(std::string_view text);
// A CSV field, quoted where needed, that a spreadsheet will not run as a formula.
std::string csv_text(std::string_view text);

}  // namespace optbench::report
