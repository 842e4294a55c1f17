// From a word as it is written to the words that Bash would make of it. No command is run: what
// would need one becomes an unknown (see variables.h).
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "lib/import/shell/variables.h"

namespace optbench::importer::shell {

class Expander {
 public:
  explicit Expander(Variables& variables) : variables_(variables) {}

  // Expands a command's argument, which unquoted blanks split into several words.
  Words words(std::string_view raw);
  // These expand the value of an assignment, and a here-document. Neither is split.
  std::string text(std::string_view raw);
  std::string document(std::string_view raw);
  // Evaluates the inside of $((...)) to a number, or to an unknown's mark.
  std::string arithmetic(std::string_view raw);
  // As text(), for a test of emptiness: a variable that is not set is then empty, and not unknown.
  std::string text_or_nothing(std::string_view raw);

  // The variables that were assumed to be unset, for a note to the user.
  std::set<std::string> assumed_unset;

 private:
  class Fields;

  void expand(std::string_view raw, bool is_quoted, Fields& fields);
  size_t expand_dollar(std::string_view raw, size_t at, bool is_quoted, Fields& fields);
  Words parameter(std::string_view inside);
  Words arguments();
  std::optional<Words> elements(const std::string& name, std::string_view index);
  Words modified(const std::string& name, std::optional<Words> value, std::string_view modifier);
  std::string output_of(std::string_view command);

  Variables& variables_;
  bool unset_is_empty_ = false;
  int depth_ = 0;
};

}  // namespace optbench::importer::shell
