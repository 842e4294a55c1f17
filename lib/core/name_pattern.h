#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace re2 {
class RE2;
}

namespace optbench {

// Picks tensors by name.
class NamePattern {
 public:
  // `match_type` is contains, startswith, endswith or regex. A regex is in RE2's syntax, and is
  // anchored at the start only. Throws InputError.
  explicit NamePattern(std::string pattern, std::string_view match_type = "contains");

  // Parses "TYPE:PATTERN", or a bare pattern that a name must contain.
  static NamePattern parse(std::string_view text);

  bool matches(std::string_view name) const;
  // The inverse of parse().
  std::string text() const;

 private:
  enum class Type : uint8_t { contains, startswith, endswith, regex };

  std::string pattern_;
  Type type_ = Type::contains;
  std::shared_ptr<const re2::RE2> regex_;
};

bool matches_any(const std::vector<NamePattern>& patterns, std::string_view name);

}  // namespace optbench
