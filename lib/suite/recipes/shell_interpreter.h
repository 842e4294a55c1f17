// Walks a script's commands. Where it cannot tell which way a test goes, it takes both.
#pragma once

#include "lib/suite/recipes/shell_expansion.h"
#include "lib/suite/recipes/shell_script.h"

namespace optbench::suite::shell {

// Throws InputError for the control characters that marks are made of.
void require_plain_script(std::string_view text);

// Gives the words of the launch, or none. Its notes and the files that it read go in `launch`.
Words interpret(std::string_view text, const std::filesystem::path& folder, Expander& expander,
                Variables& variables, const std::function<bool(const std::string&)>& is_setting,
                Launch& launch);

}  // namespace optbench::suite::shell
