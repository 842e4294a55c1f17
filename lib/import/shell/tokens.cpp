#include "lib/import/shell/tokens.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/import/shell/syntax.h"

namespace optbench::importer::shell {
namespace {

// Longer ones come before their prefixes.
constexpr std::array<std::string_view, 24> kOperators{
    "<<<", "<<-", ";;&", "&>>", "&&", "||", ";;", ";&", "<<", ">>", "<&", ">&",
    "&>",  "<>",  ">|",  "|&",  "\n", ";",  "&",  "|",  "<",  ">",  "(",  ")"};

bool is_blank(char letter) { return letter == ' ' || letter == '\t'; }

// NOLINTBEGIN(misc-no-recursion): `end_of_part` stops at kMaxNesting
size_t end_of_enclosed(std::string_view text, size_t inside, char closer, int depth) {
  const bool is_command = closer == ')';
  for (size_t at = inside; at < text.size();) {
    const char letter = text[at];
    if (letter == closer) return at + 1;
    if (is_command && letter == '#' && (is_blank(text[at - 1]) || text[at - 1] == '\n')) {
      at = text.find('\n', at);
    } else if (is_command && letter == '(') {
      at = end_of_part(text, at, depth + 1);
    } else if (letter == '\\' ||
               (closer != '\'' && closer != '`' && !(closer == '"' && letter == '\''))) {
      at = letter == '(' || (closer == '"' && text.substr(at, 2) == "$'")
               ? at + 1
               : end_of_part(text, at, depth + 1);
    } else {
      ++at;
    }
  }
  throw InputError(fmt::format("{} is never closed", quote(text.substr(inside - 1, 24))));
}

}  // namespace

size_t end_of_part(std::string_view text, size_t at, int depth) {
  if (depth > kMaxNesting) throw InputError(fmt::format("nested more than {} deep", kMaxNesting));
  const std::string_view pair = text.substr(at, 2);
  if (pair == "${") return end_of_enclosed(text, at + 2, '}', depth);
  if (pair == "$(") return end_of_enclosed(text, at + 2, ')', depth);
  if (pair == "$'") return end_of_enclosed(text, at + 2, '\'', depth);
  switch (text[at]) {
    case '\\':
      return at + pair.size();
    case '(':
      return end_of_enclosed(text, at + 1, ')', depth);
    case '"':
    case '`':
      return end_of_enclosed(text, at + 1, text[at], depth);
    case '\'':
      if (const size_t end = text.find('\'', at + 1); end != std::string_view::npos) return end + 1;
      throw InputError(fmt::format("{} is never closed", quote(text.substr(at, 24))));
    default:
      return at + 1;
  }
}
// NOLINTEND(misc-no-recursion)

size_t name_length(std::string_view text) {
  const auto ends_name = [](unsigned char letter) {
    return std::isalnum(letter) == 0 && letter != '_';
  };
  return static_cast<size_t>(std::ranges::find_if(text, ends_name) - text.begin());
}

Tokens::Tokens(std::string_view text) : text_(text) { take(); }

Token Tokens::take() {
  try {
    return std::exchange(next_, read());
  } catch (const InputError& error) {
    throw InputError(fmt::format("line {}: {}", line_, error.what()));
  }
}

size_t Tokens::expect_document() {
  std::string& delimiter = delimiters_.emplace_back(next_.text);
  std::erase_if(delimiter,
                [](char letter) { return letter == '\'' || letter == '"' || letter == '\\'; });
  return documents.size() + delimiters_.size();
}

void Tokens::advance_to(size_t end) {
  line_ += static_cast<size_t>(std::count(text_.begin() + at_, text_.begin() + end, '\n'));
  at_ = end;
}

void Tokens::skip_blanks() {
  while (at_ < text_.size()) {
    if (is_blank(text_[at_])) {
      ++at_;
    } else if (text_.substr(at_, 2) == "\\\n") {
      advance_to(at_ + 2);
    } else {
      if (text_[at_] == '#') at_ = std::min(text_.find('\n', at_), text_.size());
      return;
    }
  }
}

void Tokens::read_documents() {
  for (const std::string& delimiter : std::exchange(delimiters_, {})) {
    std::string& document = documents.emplace_back();
    while (at_ < text_.size()) {
      const size_t end = std::min(text_.find('\n', at_), text_.size());
      const std::string_view line = trimmed(text_.substr(at_, end - at_));
      advance_to(std::min(end + 1, text_.size()));
      if (line == delimiter) break;
      if (!line.starts_with('#')) document.append(line) += '\n';
    }
  }
}

Token Tokens::read() {
  skip_blanks();
  Token token{"", true, line_};
  const std::string_view rest = text_.substr(at_);
  if (rest.empty()) return token;
  if (rest.starts_with("((") || rest.starts_with("<(") || rest.starts_with(">(")) {
    const size_t end = end_of_part(text_, at_ + (rest[0] == '(' ? 0 : 1));
    token = {std::string(rest.substr(0, end - at_)), false, line_};
    advance_to(end);
    return token;
  }
  // The 2 of 2>log is no argument.
  const bool names_descriptor =
      rest.size() > 1 && rest[0] >= '0' && rest[0] <= '9' && (rest[1] == '>' || rest[1] == '<');
  if (names_descriptor) ++at_;
  for (const std::string_view symbol : kOperators) {
    if (!text_.substr(at_).starts_with(symbol)) continue;
    advance_to(at_ + symbol.size());
    if (symbol == "\n") read_documents();
    token.text = symbol;
    return token;
  }
  return {read_word(true), false, token.line};
}

// NOLINTBEGIN(misc-no-recursion): an element cannot be an array itself
std::string Tokens::read_word(bool may_be_array) {
  constexpr std::string_view kEnders = " \t\n;&|<>()";
  const size_t start = at_;
  while (at_ < text_.size() && kEnders.find(text_[at_]) == std::string_view::npos)
    advance_to(end_of_part(text_, at_));
  std::string word(text_.substr(start, at_ - start));
  if (may_be_array && word.ends_with('=') && text_.substr(at_).starts_with('('))
    word += "(" + read_elements();
  return word;
}

std::string Tokens::read_elements() {
  std::string elements;
  for (++at_, skip_blanks(); at_ < text_.size(); skip_blanks()) {
    if (text_[at_] == ')') {
      ++at_;
      return elements;
    }
    if (text_[at_] == '\n') {
      advance_to(at_ + 1);
      continue;
    }
    const std::string word = read_word(false);
    if (word.empty())
      throw InputError(fmt::format("{} cannot stand in an array", quote(text_.substr(at_, 1))));
    elements += kElementMark + word;
  }
  throw InputError("an array is never closed");
}
// NOLINTEND(misc-no-recursion)

}  // namespace optbench::importer::shell
