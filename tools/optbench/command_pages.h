// What the help says of each command, apart from its flags' own words.
#pragma once

#include <string_view>
#include <vector>

namespace optbench::cli {

struct HelpExample {
  std::string_view purpose;
  std::string_view command;
};

struct CommandPage {
  std::string_view name;
  std::string_view summary;    // its line in the list of commands
  std::string_view arguments;  // what follows its name in the usage line
  std::string_view description;
  std::vector<HelpExample> examples = {};
  std::vector<std::string_view> common_flags = {};  // --help shows these, and --help-all the rest
};

// In the order in which the overview lists them.
const std::vector<CommandPage>& command_pages();
const CommandPage& page_of(std::string_view command);

// The examples that the overview begins with.
const std::vector<HelpExample>& first_steps();

}  // namespace optbench::cli
