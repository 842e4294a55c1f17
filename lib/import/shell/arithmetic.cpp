#include "lib/import/shell/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lib/core/text.h"
#include "lib/import/shell/syntax.h"
#include "lib/import/shell/tokens.h"

namespace optbench::importer::shell {
namespace {

// Doubles hold every whole number below this, so one range check covers all overflows.
constexpr double kLargestExact = 0x1p53;

struct Operation {
  std::string_view symbol;
  int precedence;
  double (*apply)(double, double);
};

constexpr double truth(bool holds) { return holds ? 1 : 0; }

// Longer symbols come before their prefixes.
constexpr std::array<Operation, 14> kOperations{{
    {"**", 7, [](double a, double b) { return std::pow(a, b); }},
    {"||", 1, [](double a, double b) { return truth(a != 0 || b != 0); }},
    {"&&", 2, [](double a, double b) { return truth(a != 0 && b != 0); }},
    {"==", 3, [](double a, double b) { return truth(a == b); }},
    {"!=", 3, [](double a, double b) { return truth(a != b); }},
    {"<=", 4, [](double a, double b) { return truth(a <= b); }},
    {">=", 4, [](double a, double b) { return truth(a >= b); }},
    {"<", 4, [](double a, double b) { return truth(a < b); }},
    {">", 4, [](double a, double b) { return truth(a > b); }},
    {"+", 5, [](double a, double b) { return a + b; }},
    {"-", 5, [](double a, double b) { return a - b; }},
    {"*", 6, [](double a, double b) { return a * b; }},
    {"/", 6, [](double a, double b) { return b == 0 ? NAN : (a - std::fmod(a, b)) / b; }},
    {"%", 6, [](double a, double b) { return std::fmod(a, b); }},
}};

class Evaluation {
 public:
  Evaluation(std::string_view text, const NumberOf& number_of)
      : rest_(text), number_of_(number_of) {}

  std::optional<int64_t> result() && {
    const double value = binary(0, 0);
    if (!is_sound_ || !trimmed(rest_).empty()) return std::nullopt;
    return static_cast<int64_t>(value);
  }

 private:
  bool takes(std::string_view symbol) {
    rest_ = trimmed(rest_);
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  double checked(double value) {
    is_sound_ = is_sound_ && std::fabs(value) < kLargestExact && value == std::floor(value);
    return is_sound_ ? value : 0;
  }

  // NOLINTBEGIN(misc-no-recursion): `operand` stops at kMaxNesting
  double operand(int depth) {
    if (depth > kMaxNesting) return checked(NAN);
    if (takes("-")) return -operand(depth + 1);
    if (takes("!")) return truth(operand(depth + 1) == 0);
    if (takes("(")) {
      const double value = binary(0, depth + 1);
      return takes(")") ? value : checked(NAN);
    }
    const std::string word(rest_.substr(0, name_length(rest_)));
    rest_.remove_prefix(word.size());
    // Bash reads a leading zero as octal.
    if (word.empty() || (word.size() > 1 && word[0] == '0')) return checked(NAN);
    if (const std::optional<uint64_t> number = parse_unsigned(word))
      return checked(static_cast<double>(*number));
    const std::optional<int64_t> value = number_of_(word);
    return checked(value ? static_cast<double>(*value) : NAN);
  }

  double binary(int least, int depth) {
    double value = operand(depth);
    while (is_sound_) {
      rest_ = trimmed(rest_);
      const auto is_next = [&](const Operation& known) { return rest_.starts_with(known.symbol); };
      const auto* const next = std::ranges::find_if(kOperations, is_next);
      if (next == kOperations.end() || next->precedence < least) break;
      takes(next->symbol);
      const bool binds_right = next->symbol == "**";
      value =
          checked(next->apply(value, binary(next->precedence + (binds_right ? 0 : 1), depth + 1)));
    }
    return value;
  }
  // NOLINTEND(misc-no-recursion)

  std::string_view rest_;
  const NumberOf& number_of_;
  bool is_sound_ = true;
};

}  // namespace

std::optional<int64_t> evaluate(std::string_view expression, const NumberOf& number_of) {
  return Evaluation(expression, number_of).result();
}

}  // namespace optbench::importer::shell
