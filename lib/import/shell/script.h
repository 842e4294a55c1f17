// Follows a launch script's variables, tests and functions to the command that starts training.
// It runs nothing, and reads no file but those that the script sources by a relative path.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/import/answers.h"

namespace optbench::importer::shell {

struct Argument {
  std::string text;  // as much as is known
  // If part of the argument is unknown, or it may not be passed at all: the reason, and the
  // variable that would settle it.
  std::string why_unknown;
  std::string variable;
};

struct Launch {
  std::vector<Argument> arguments;
  std::vector<std::string> notes;
  std::vector<std::filesystem::path> sourced;
};

// The launch is the command with the most flags that `is_setting` knows. A text that starts with a
// flag is a list of arguments. Throws InputError.
Launch find_launch(std::string_view text, const std::filesystem::path& folder, Answers& answers,
                   const std::function<bool(const std::string& flag)>& is_setting);

}  // namespace optbench::importer::shell
