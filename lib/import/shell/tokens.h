// Cuts Bash into words and operators.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::importer::shell {

struct Token {
  std::string text;  // empty at the end
  bool is_operator = false;
  size_t line = 0;

  bool is(std::string_view symbol) const { return is_operator && text == symbol; }
  bool is_word(std::string_view word) const { return !is_operator && text == word; }
};

// A word such as A=(1 "2 3") has this character before each element, in place of its brackets.
inline constexpr char kElementMark = '\0';

// The index just past the quoted or bracketed part that starts at `at`, or else just past that one
// character. Throws InputError if the part is not closed.
size_t end_of_part(std::string_view text, size_t at, int depth = 0);

// The length of the variable name at the front, or 0.
size_t name_length(std::string_view text);

class Tokens {
 public:
  explicit Tokens(std::string_view text);

  const Token& peek() const { return next_; }
  Token take();
  // Takes the next token as a here-document's delimiter. Returns the place in `documents`, from 1,
  // that the document will have.
  size_t expect_document();

  std::vector<std::string> documents;

 private:
  Token read();
  void skip_blanks();
  void read_documents();
  std::string read_word(bool may_be_array);
  std::string read_elements();
  void advance_to(size_t end);

  std::string_view text_;
  size_t at_ = 0;
  size_t line_ = 1;
  std::vector<std::string> delimiters_;  // of the documents that follow this line
  Token next_;
};

}  // namespace optbench::importer::shell
