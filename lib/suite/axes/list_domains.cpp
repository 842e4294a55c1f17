// The domains of the axes whose one value is itself a list.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/suite/axes/domains.h"

namespace optbench::suite {
namespace {

std::vector<std::string> items_of(const std::string& text) {
  if (lowercase(text) == "none") return {};
  std::vector<std::string> items(1);
  int depth = 0;
  bool escaped = false;
  for (const char letter : text) {
    if (!escaped && std::string_view("([{").find(letter) != std::string_view::npos) ++depth;
    if (!escaped && depth > 0 && std::string_view(")]}").find(letter) != std::string_view::npos)
      --depth;
    if (letter == ',' && depth == 0 && !escaped) {
      items.emplace_back();
    } else if (letter != ' ' || !items.back().empty()) {
      items.back() += letter;
    }
    escaped = !escaped && letter == '\\';
  }
  return items;
}

template <class Item>
Domain list_domain(std::string description, Item (*parse)(const std::string&),
                   std::string (*spell)(const Item&), Setter<std::vector<Item>> set) {
  const auto parse_all = [parse](const std::string& text) {
    std::vector<Item> items;
    for (const std::string& item : items_of(text)) items.push_back(parse(item));
    return items;
  };
  const auto canonical = [=](const std::string& text) {
    std::vector<std::string> words;
    for (const Item& item : parse_all(text)) words.push_back(spell(item));
    return words.empty() ? "none" : fmt::format("{}", fmt::join(words, ","));
  };
  return {ValueType::text,
          std::move(description),
          canonical,
          [parse_all, set = std::move(set)](CaseConfig& config, const std::string& text) {
            set(config, parse_all(text));
          },
          /*choices=*/{},
          /*multiplies=*/false};
}

double parse_amount(const std::string& text) {
  const double value = parse_number(text).value_or(-1);
  if (value >= 0 && value <= 1e15) return std::fabs(value);
  throw InputError(fmt::format("{} is not a number from 0 to 1e15", quote(text)));
}

double parse_whole_amount(const std::string& text) {
  const double value = parse_amount(text);
  if (value != std::floor(value))
    throw InputError(fmt::format("{} is not a whole number", quote(text)));
  return value;
}

LrOverride parse_override(const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos)
    throw InputError(fmt::format("{} is not [TYPE:]PATTERN=LR", quote(text)));
  return {NamePattern::parse(text.substr(0, equals)), parse_amount(text.substr(equals + 1))};
}

RuleChoice parse_rule_choice(const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos)
    throw InputError(fmt::format("{} is not [TYPE:]PATTERN=RULE", quote(text)));
  std::string rule = lowercase(text.substr(equals + 1));
  for (const Algorithm algorithm : kAlgorithms) {
    if (std::ranges::count(rule_of(algorithm).spellings, rule) > 0) rule = name_of(algorithm);
  }
  return {NamePattern::parse(text.substr(0, equals)), algorithm_named(rule)};
}

std::string parse_name(const std::string& text) {
  if (text.empty()) throw InputError("a name must not be empty");
  return text;
}

}  // namespace

Domain patterns_domain(Setter<Patterns> set) {
  return list_domain<NamePattern>(
      "none, or one list of [TYPE:]PATTERN",
      [](const std::string& text) { return NamePattern::parse(text); },
      [](const NamePattern& pattern) { return pattern.text(); }, std::move(set));
}

Domain overrides_domain(Setter<std::vector<LrOverride>> set) {
  return list_domain<LrOverride>(
      "none, or one list of [TYPE:]PATTERN=LR", &parse_override,
      [](const LrOverride& rule) { return fmt::format("{}={}", rule.pattern.text(), rule.lr); },
      std::move(set));
}

Domain rule_choices_domain(Setter<std::vector<RuleChoice>> set) {
  return list_domain<RuleChoice>(
      "none, or one list of [TYPE:]PATTERN=RULE", &parse_rule_choice,
      [](const RuleChoice& choice) {
        return fmt::format("{}={}", choice.pattern.text(), name_of(choice.algorithm));
      },
      std::move(set));
}

Domain names_domain(Setter<std::vector<std::string>> set) {
  return list_domain<std::string>(
      "none, or one list of parts of names", &parse_name,
      [](const std::string& name) { return name; }, std::move(set));
}

Domain numbers_domain(bool whole, Setter<std::vector<double>> set) {
  Domain domain = list_domain<double>(
      "one list, with a number for each cycle or one for all",
      whole ? &parse_whole_amount : &parse_amount,
      [](const double& value) { return fmt::format("{}", value); }, std::move(set));
  domain.canonical = [canonical = domain.canonical](const std::string& text) {
    if (lowercase(text) == "none") throw InputError("it takes at least one number");
    return canonical(text);
  };
  return domain;
}

}  // namespace optbench::suite
