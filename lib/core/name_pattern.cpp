#include "lib/core/name_pattern.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

const std::vector<std::string>& type_names() {
  static const std::vector<std::string> names{"contains", "startswith", "endswith", "regex"};
  return names;
}

}  // namespace

NamePattern::NamePattern(std::string pattern, std::string_view match_type)
    : pattern_(std::move(pattern)) {
  const auto found = std::find(type_names().begin(), type_names().end(), lowercase(match_type));
  if (found == type_names().end()) {
    throw InputError(fmt::format("unknown match type {}; {}", quote(match_type),
                                 suggest(match_type, type_names())));
  }
  if (pattern_.empty()) throw InputError("a pattern must not be empty");
  constexpr size_t kLongestPattern = 1000;
  if (pattern_.size() > kLongestPattern)
    throw InputError(fmt::format("pattern {} has more than {} characters", quote(pattern_),
                                 with_commas(kLongestPattern)));
  type_ = static_cast<Type>(found - type_names().begin());
  if (type_ != Type::regex) return;
  // RE2 has no look-ahead, unlike Python's regexes, but it matches in linear time.
  RE2::Options options(RE2::Quiet);
  options.set_max_mem(1 << 20);
  regex_ = std::make_shared<RE2>(pattern_, options);
  if (!regex_->ok())
    throw InputError(fmt::format("bad regex {}: {}", quote(pattern_), printable(regex_->error())));
}

NamePattern NamePattern::parse(std::string_view text) {
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) return NamePattern(std::string(text));
  return NamePattern(std::string(text.substr(colon + 1)), text.substr(0, colon));
}

bool NamePattern::matches(std::string_view name) const {
  switch (type_) {
    case Type::contains:
      return name.find(pattern_) != std::string_view::npos;
    case Type::startswith:
      return name.starts_with(pattern_);
    case Type::endswith:
      return name.ends_with(pattern_);
    default:
      return regex_->Match({name.data(), name.size()}, 0, name.size(), RE2::ANCHOR_START, nullptr,
                           0);
  }
}

std::string NamePattern::text() const {
  if (type_ == Type::contains && pattern_.find(':') == std::string::npos && pattern_ != "none")
    return pattern_;
  return type_names().at(static_cast<size_t>(type_)) + ":" + pattern_;
}

bool matches_any(const std::vector<NamePattern>& patterns, std::string_view name) {
  return std::any_of(patterns.begin(), patterns.end(),
                     [&](const NamePattern& pattern) { return pattern.matches(name); });
}

}  // namespace optbench
