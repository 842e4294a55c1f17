#include "lib/import/shell/conditions.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "lib/import/shell/tokens.h"

namespace optbench::importer::shell {
namespace {

using Raw = std::span<const std::string>;

class Condition {
 public:
  Condition(size_t line, Expander& expander, Variables& variables)
      : line_(line), expander_(expander), variables_(variables) {}

  Truth of_alternatives(Raw raw) {
    if (std::ranges::count(raw, "(") > 0) return undecided();
    Truth any{false};
    Truth all;
    for (auto start = raw.begin();;) {
      const auto end = std::find_if(start, raw.end(), [](const std::string& word) {
        return word == "&&" || word == "||" || word == "-a" || word == "-o";
      });
      all = both(all, of_term({start, end}));
      if (end == raw.end()) return either(any, all);
      if (*end == "||" || *end == "-o") any = either(any, std::exchange(all, {}));
      start = end + 1;
    }
  }

 private:
  Truth undecided() {
    return {true,
            variables_.mark({fmt::format("the test on line {} cannot be decided", line_), ""})};
  }

  Truth unless_unknown(const std::string& text, bool holds) {
    return {holds, has_unknown(text) ? variables_.mark(variables_.first_unknown_in(text)) : ""};
  }

  Truth of_term(Raw raw) {
    const bool is_negated = raw.size() > 1 && raw[0] == "!";
    if (is_negated) raw = raw.subspan(1);
    Truth truth;
    if (raw.size() == 1 || (raw.size() == 2 && (raw[0] == "-n" || raw[0] == "-z"))) {
      const std::string text = expander_.text_or_nothing(raw.back());
      truth = unless_unknown(text, text.empty() == (raw.size() == 2 && raw[0] == "-z"));
    } else {
      truth = raw.size() == 3 ? of_comparison(raw[0], raw[1], raw[2]) : undecided();
    }
    return is_negated ? !truth : truth;
  }

  Truth of_comparison(const std::string& left, const std::string& symbol,
                      const std::string& right) {
    static const std::map<std::string, std::string> numeric{
        {"-eq", "=="}, {"-ne", "!="}, {"-lt", "<"}, {"-le", "<="}, {"-gt", ">"}, {"-ge", ">="}};
    if (const auto found = numeric.find(symbol); found != numeric.end()) {
      const std::string value = expander_.arithmetic(left + found->second + right);
      return unless_unknown(value, value == "1");
    }
    if (symbol != "=" && symbol != "==" && symbol != "!=") return undecided();
    const Truth truth = matches(expander_.text(left), right, expander_, variables_);
    return symbol == "!=" ? !truth : truth;
  }

  size_t line_;
  Expander& expander_;
  Variables& variables_;
};

}  // namespace

Truth both(const Truth& first, const Truth& second) {
  if (first.is(false) || second.is(false)) return {false};
  return first.is(true) ? second : first;
}

Truth either(const Truth& first, const Truth& second) { return !both(!first, !second); }

Truth matches(const std::string& text, const std::string& raw, Expander& expander,
              Variables& variables) {
  if (raw == "*") return {true};
  const std::string pattern = expander.text(raw);
  const bool is_quoted = raw.find_first_of("\"'") == 0 && end_of_part(raw, 0) == raw.size();
  if (const std::string pair = text + pattern; has_unknown(pair))
    return {true, variables.mark(variables.first_unknown_in(pair))};
  variables.spend(text.size() * pattern.size());
  return {text == pattern || (!is_quoted && fnmatch(pattern.c_str(), text.c_str(), 0) == 0)};
}

Truth test(Raw raw, size_t line, Expander& expander, Variables& variables) {
  return Condition(line, expander, variables).of_alternatives(raw);
}

}  // namespace optbench::importer::shell
