// An *answer* is a value that the user gives with --set, for a variable or a key of a recipe.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::importer {

// The spelling in which keys are compared: "--Min-LR" becomes "min_lr".
std::string plain_key(std::string_view key);

class Answers {
 public:
  // Each assignment is NAME=VALUE. Throws InputError.
  explicit Answers(const std::vector<std::string>& assignments);

  std::optional<std::string> for_variable(const std::string& name);
  // Matches any spelling of the key, but not an answer that a shell variable has already taken.
  std::optional<std::string> for_key(const std::string& key);

  // Throws InputError for an answer that was never looked up, since it would have no effect.
  void require_all_used() const;

 private:
  std::map<std::string, std::string> values_;
  std::set<std::string> asked_variables_;
  std::set<std::string> asked_keys_;
};

}  // namespace optbench::importer
