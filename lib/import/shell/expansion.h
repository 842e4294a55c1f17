// From a word as it is written to the words that Bash would make of it. No command is run: what
// would need one becomes a doubt.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "lib/import/shell/variables.h"

namespace optbench::suite::shell {

// The length of the variable name at the front, or 0.
size_t name_length(std::string_view text);

class Expander {
 public:
  explicit Expander(Variables& variables) : variables_(variables) {}

  // As an argument, which unquoted blanks split.
  Words words(std::string_view raw);
  // As the value of an assignment, and as a here-document.
  std::string text(std::string_view raw);
  std::string document(std::string_view raw);
  // A number, or a doubt.
  std::string arithmetic(std::string_view raw);
  // As text(), for a test of whether it is empty: a variable that is not set is then no doubt.
  std::string text_or_nothing(std::string_view raw);

  // The variables that were taken not to be set.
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

}  // namespace optbench::suite::shell
