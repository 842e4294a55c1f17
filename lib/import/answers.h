// What the user says with --set, where a recipe leaves a value open.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::suite {

// In lower case, with _ for -, and with no dashes in front.
std::string plain_key(std::string_view key);

class Answers {
 public:
  // Each is NAME=VALUE. Throws InputError.
  explicit Answers(const std::vector<std::string>& assignments);

  std::optional<std::string> for_variable(const std::string& name);
  // In any spelling, unless a variable took it.
  std::optional<std::string> for_key(const std::string& key);

  // Throws InputError for one that nothing asked for.
  void require_all_used() const;

 private:
  std::map<std::string, std::string> values_;
  std::set<std::string> asked_variables_;
  std::set<std::string> asked_keys_;
};

}  // namespace optbench::suite
