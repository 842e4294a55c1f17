#include "lib/suite/axes/comma_lists.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::suite {
namespace {

using ListParts = std::vector<std::string>;

constexpr std::string_view kDecimalDigits = "0123456789";

size_t leading_digits(std::string_view text) {
  return std::min(text.find_first_not_of(kDecimalDigits), text.size());
}

bool is_digits(std::string_view text) {
  return !text.empty() && leading_digits(text) == text.size();
}

// As 001 and 05. Nobody writes one value of a list so, unless the values before it are padded too.
bool is_zero_padded(std::string_view text) {
  return text.starts_with('0') && leading_digits(text) > 1;
}

// As 8,128 and 10,100: powers of two, or round values that are within a factor of ten.
bool is_usual_sweep(uint64_t left, uint64_t right) {
  return (std::has_single_bit(left) && std::has_single_bit(right)) ||
         (left % 5 == 0 && right % 5 == 0 && std::max(left, right) <= 10 * std::min(left, right));
}

// A number that is cut at a comma leaves a drop in the list, as in 500,1,500.
bool is_rising(const ListParts& parts) {
  return std::ranges::adjacent_find(parts, [](const auto& left, const auto& right) {
           return !(parse_number(left).value_or(0) < parse_number(right).value_or(0));
         }) == parts.end();
}

// What a flag's values look like, which decides the ways in which a comma can be misread.
struct NumberHabits {
  std::function<bool(const std::string&)> takes;
  // Whole numbers are usual, as for a clipping norm but not for an lr.
  bool has_whole_values = true;
};

class CommaReader {
 public:
  CommaReader(const std::string& text, NumberHabits habits)
      : text_(text), parts_(split(text, ',')), habits_(std::move(habits)) {}

  // The number that some of the text's parts may be meant as; empty if they are plainly a list.
  std::string other_meaning() const {
    size_t comma = text_.find(',');
    for (size_t index = 1; index < parts_.size(); ++index, comma = text_.find(',', comma + 1)) {
      const std::string& left = parts_[index - 1];
      if (leading_digits(std::string_view(text_).substr(comma + 1)) == 0 || left.empty() ||
          !is_digits(left.substr(left.size() - 1)) || is_zero_padded(left))
        continue;
      if (std::string number = as_thousands(index); !number.empty()) return number;
      if (std::string number = as_decimal(left, parts_[index]); !number.empty()) return number;
    }
    return "";
  }

 private:
  std::string as_thousands(size_t index) const {
    const std::string& left = parts_[index - 1];
    const std::string& right = parts_[index];
    if (left == "0" || leading_digits(right) != 3) return "";
    std::string number = left + right;
    size_t end = index + 1;
    for (; end < parts_.size() && leading_digits(parts_[end]) == 3; ++end) number += parts_[end];
    const bool is_padded = std::any_of(&parts_[index], parts_.data() + end, &is_zero_padded);
    if (!is_padded) {
      const bool is_grouped = is_digits(left) && left.size() <= 3 && is_digits(right);
      if (!is_grouped || is_usual_sweep(std::stoull(left), std::stoull(right))) return "";
      if (end - index + 1 < parts_.size() && is_rising(parts_)) return "";
    }
    return habits_.takes(number) ? number : "";
  }

  std::string as_decimal(const std::string& left, const std::string& right) const {
    std::string number = left + "." + right;
    if (!is_digits(left) || !parse_number(number) || !habits_.takes("0.5") ||
        !habits_.takes(number))
      return "";
    if (is_zero_padded(right)) return number;
    // Whoever writes a decimal point elsewhere in the list does not also write decimal commas.
    if (text_.find('.') != std::string::npos) return "";
    // 1,5e-4 may be one lr, but a mantissa does not start with 0, so 0,1e-4 is two.
    if (!is_digits(right)) return left == "0" ? "" : number;
    if (!habits_.has_whole_values) return number;
    const bool is_likely =
        right.ends_with('5') || (left == "0" && right != "1" && !right.ends_with('0'));
    return parts_.size() == 2 && is_likely ? number : "";
  }

  const std::string& text_;
  ListParts parts_;
  NumberHabits habits_;
};

// Besides the numeric axes, the lists of a cycle's values have a number as their default.
bool has_numbers(const Axis& axis) {
  return axis.domain.type == ValueType::number || parse_number(axis.fallback);
}

bool axis_takes(const Axis& axis, const std::string& value) {
  try {
    axis.domain.canonical(value);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// As a count, 2.000 would be read as 2, where much of the world means 2000.
void refuse_thousands_points(const Axis& axis, const std::string& text) {
  for (const std::string& part : split(text, ',')) {
    if (!part.ends_with(".000") || !has_numbers(axis) || axis_takes(axis, "0.5")) continue;
    throw InputError(
        fmt::format("{0} is ambiguous: the point may be a thousands separator. Write {1}000 or {1}",
                    quote(part), printable(part.substr(0, part.size() - 4))));
  }
}

std::string other_meaning_for(const Axis& axis, const std::string& text) {
  std::error_code ignored;
  const bool has_shapes = axis.name == "model" && !std::filesystem::exists(text, ignored);
  // A seed is a label, which nobody writes with separators.
  if ((!has_numbers(axis) && !has_shapes) || axis.name == "seed") return "";
  const auto takes = [&](const std::string& number) {
    return has_shapes ? number.find_first_of("./") == std::string::npos : axis_takes(axis, number);
  };
  const bool has_whole_values =
      parse_number(axis.fallback).value_or(0) >= 1 || axis.name == "loss_scale";
  return CommaReader(text, {takes, has_whole_values}).other_meaning();
}

std::string with_spaced_commas(const std::string& text) {
  return fmt::format("{}", fmt::join(split(text, ','), ", "));
}

std::string ambiguity_text(const std::string& text, const std::string& number) {
  return fmt::format(
      "{} is ambiguous: a comma separates the values of a list, but here it may be {}. For one "
      "number, write {}; for a list, put a space after each comma: {}",
      quote(text),
      number.find('.') == std::string::npos ? "a thousands separator" : "a decimal comma",
      printable(number), quote(with_spaced_commas(text)));
}

}  // namespace

void require_plain_list(const Axis& axis, const std::string& text) {
  refuse_thousands_points(axis, text);
  if (text.find(',') == std::string::npos) return;
  const std::string number = other_meaning_for(axis, text);
  if (!number.empty()) throw InputError(ambiguity_text(text, number));
}

void require_plain_step_list(const std::string& flag, const std::string& text) {
  const auto takes = [](const std::string& steps) { return steps.find('.') == std::string::npos; };
  const std::string number = CommaReader(text, {takes}).other_meaning();
  if (!number.empty()) throw InputError(flag + ": " + ambiguity_text(text, number));
}

std::string as_plain_list(const Axis& axis, const std::string& value) {
  const bool is_plain =
      value.find(',') == std::string::npos || other_meaning_for(axis, value).empty();
  return is_plain ? value : with_spaced_commas(value);
}

}  // namespace optbench::suite
