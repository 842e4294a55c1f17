// The kinds of value that axes take.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "lib/suite/axes/axis.h"

namespace optbench::suite {

template <class T>
using Setter = std::function<void(CaseConfig&, T)>;

// The Setter that stores an axis's value in one member of the CaseConfig, such as `mesh.tp`. It is
// a macro because a pointer to a member cannot name a nested one.
#define STORE_IN(member)                                         \
  [](CaseConfig& config, const auto& value) {                    \
    config.member = static_cast<decltype(config.member)>(value); \
  }

using Spellings = std::map<std::string, std::string>;

// One of `words`, in any case, or another spelling of one, such as of a dtype.
Domain word_domain(const std::vector<std::string>& words, Setter<const std::string&> set,
                   Spellings spellings = {});

template <class T>
Domain choice_domain(const std::vector<std::pair<std::string, T>>& choices, Setter<T> set,
                     Spellings spellings = {}) {
  std::vector<std::string> words;
  words.reserve(choices.size());
  for (const auto& choice : choices) words.push_back(choice.first);
  const std::map<std::string, T> values(choices.begin(), choices.end());
  return word_domain(
      words, [=](CaseConfig& config, const std::string& word) { set(config, values.at(word)); },
      std::move(spellings));
}

Domain dtype_domain(const std::vector<DType>& dtypes, Setter<DType> set);

Domain boolean_domain(Setter<bool> set);

// Finite; finite and from 0 on; and from 0 to below 1.
Domain real_domain(Setter<double> set);
Domain non_negative_domain(Setter<double> set);
Domain fraction_domain(Setter<double> set);

// `zero_word`, if there is one, is a further choice that sets 0.
Domain count_domain(uint64_t least, uint64_t most, Setter<uint64_t> set,
                    const std::string& zero_word = "");

// `domain`, or else a word, which calls `set` if there is one and otherwise sets nothing.
Domain or_word(const std::string& word, const Domain& domain,
               std::function<void(CaseConfig&)> set = nullptr);

// Some of `words`, or "all". The canonical form joins them with +.
Domain subset_domain(const std::vector<std::string>& words, Setter<std::vector<std::string>> set);

// In list_domains.cpp: axes whose one value is itself a list. "none" is the empty one.
// Of "[TYPE:]PATTERN". A comma within brackets belongs to its pattern.
Domain patterns_domain(Setter<Patterns> set);
// Of "[TYPE:]PATTERN=LR".
Domain overrides_domain(Setter<std::vector<LrOverride>> set);
// Of "[TYPE:]PATTERN=RULE".
Domain rule_choices_domain(Setter<std::vector<RuleChoice>> set);
Domain names_domain(Setter<std::vector<std::string>> set);
// Never empty.
Domain numbers_domain(bool whole, Setter<std::vector<double>> set);

}  // namespace optbench::suite
