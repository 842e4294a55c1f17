#include "lib/suite/axes/domains.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::suite {
namespace {

size_t position_of(const std::vector<std::string>& words, const std::string& word,
                   const std::string& given) {
  const auto found = std::find(words.begin(), words.end(), word);
  if (found == words.end())
    throw InputError(fmt::format("unknown value {}; {}", quote(given), suggest(given, words)));
  return static_cast<size_t>(found - words.begin());
}

// From `least` to below `limit`.
Domain interval_domain(const std::string& description, double least, double limit,
                       Setter<double> set) {
  const auto canonical = [=](const std::string& text) {
    const double value = parse_number(text).value_or(limit);
    if (value >= least && value < limit) return fmt::format("{}", value == 0 ? 0 : value);
    throw InputError(fmt::format("{} is not {}", quote(text), description));
  };
  return {ValueType::number, description, canonical,
          [set = std::move(set)](CaseConfig& config, const std::string& text) {
            set(config, parse_real(text).value());
          }};
}

}  // namespace

Domain word_domain(const std::vector<std::string>& words, Setter<const std::string&> set,
                   Spellings spellings) {
  const auto canonical = [words, spellings = std::move(spellings)](const std::string& text) {
    const auto other = spellings.find(lowercase(text));
    std::string word = other == spellings.end() ? lowercase(text) : other->second;
    if (const std::optional<DType> dtype = dtype_spelt(word);
        dtype && std::ranges::count(words, traits(*dtype).name) > 0)
      word = traits(*dtype).name;
    if (const std::optional<uint64_t> count = parse_count(word)) word = std::to_string(*count);
    return words[position_of(words, word, text)];
  };
  return {ValueType::text, fmt::format("{}", fmt::join(words, ", ")), canonical, std::move(set),
          words};
}

Domain dtype_domain(const std::vector<DType>& dtypes, Setter<DType> set) {
  std::vector<std::pair<std::string, DType>> choices;
  choices.reserve(dtypes.size());
  for (const DType dtype : dtypes) choices.emplace_back(traits(dtype).name, dtype);
  return choice_domain(choices, std::move(set));
}

Domain boolean_domain(Setter<bool> set) {
  const Spellings spellings{{"yes", "true"}, {"on", "true"},   {"1", "true"},
                            {"no", "false"}, {"off", "false"}, {"0", "false"}};
  Domain domain =
      choice_domain<bool>({{"true", true}, {"false", false}}, std::move(set), spellings);
  domain.type = ValueType::boolean;
  return domain;
}

Domain real_domain(Setter<double> set) {
  const double most = std::numeric_limits<float>::max();
  return interval_domain("a number from -3.4e38 to 3.4e38", -most, most, std::move(set));
}

Domain non_negative_domain(Setter<double> set) {
  return interval_domain("a number from 0 to 3.4e38", 0, std::numeric_limits<float>::max(),
                         std::move(set));
}

Domain fraction_domain(Setter<double> set) {
  return interval_domain("a number from 0 to below 1", 0, 1, std::move(set));
}

Domain count_domain(uint64_t least, uint64_t most, Setter<uint64_t> set,
                    const std::string& zero_word) {
  const std::string description =
      fmt::format("{}a whole number from {} to {}", zero_word.empty() ? "" : zero_word + ", or ",
                  least, most == UINT64_MAX ? "2^64 - 1" : with_commas(static_cast<int64_t>(most)));
  const auto canonical = [=](const std::string& text) {
    if (!zero_word.empty() && lowercase(text) == zero_word) return zero_word;
    const std::optional<uint64_t> count = parse_count(text);
    if (count && *count >= least && *count <= most) return std::to_string(*count);
    throw InputError(fmt::format("{} is not {}", quote(text), description));
  };
  return {ValueType::number, description, canonical,
          [set = std::move(set)](CaseConfig& config, const std::string& text) {
            set(config, parse_unsigned(text).value_or(0));
          }};
}

Domain or_word(const std::string& word, const Domain& domain,
               std::function<void(CaseConfig&)> set) {
  const std::string description = fmt::format(
      "{}, {}{}", word, domain.description.find(", or ") == std::string::npos ? "or " : "",
      domain.description);
  const auto canonical = [=](const std::string& text) {
    if (lowercase(text) == word) return word;
    try {
      return domain.canonical(text);
    } catch (const InputError&) {
      throw InputError(fmt::format("{} is not {}", quote(text), description));
    }
  };
  std::vector<std::string> choices = domain.choices;
  choices.push_back(word);
  return {domain.type, description, canonical,
          [word, domain, set = std::move(set)](CaseConfig& config, const std::string& text) {
            if (text != word) return domain.apply(config, text);
            if (set) set(config);
          },
          choices};
}

Domain subset_domain(const std::vector<std::string>& words, Setter<std::vector<std::string>> set) {
  std::vector<std::string> choices = words;
  choices.emplace_back("all");
  const auto canonical = [choices](std::string text) -> std::string {
    std::ranges::replace(text, '+', ',');
    std::set<size_t> chosen;
    for (const std::string& word : split(text, ','))
      chosen.insert(position_of(choices, lowercase(word), word));
    if (chosen.contains(choices.size() - 1) || chosen.size() == choices.size() - 1) return "all";
    std::string joined;
    for (const size_t index : chosen) joined += (joined.empty() ? "" : "+") + choices[index];
    return joined;
  };
  return {ValueType::text,
          fmt::format("all, or some of {}", fmt::join(words, ", ")),
          canonical,
          [words, set = std::move(set)](CaseConfig& config, const std::string& text) {
            set(config, text == "all" ? words : split(text, '+'));
          },
          choices,
          /*multiplies=*/false};
}

}  // namespace optbench::suite
