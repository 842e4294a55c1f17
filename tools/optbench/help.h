// Lays out --help and --help-all.
#pragma once

#include <string>
#include <vector>

#include "lib/suite/axes/axis.h"
#include "tools/optbench/command_pages.h"

namespace optbench::cli {

// One flag of a command, as the parser has it.
struct FlagHelp {
  std::string name;         // as "--json"
  std::string placeholder;  // as "FILE"; empty for a switch
  std::string meaning;
  std::string fallback;  // empty if it has no default to show
  std::string group;
  const suite::Axis* axis = nullptr;
};

// Where to start, and the list of commands.
std::string overview_text();

// As "optbench diff FIRST SECOND [FLAGS]".
std::string usage_of(const CommandPage& page);

// What the command does, its examples and its common flags, in about a screen.
std::string short_help(const CommandPage& page, const std::vector<FlagHelp>& flags);

// The same with all of its flags, by group. It leaves out the axes, which several commands share.
std::string long_help(const CommandPage& page, const std::vector<FlagHelp>& flags);

}  // namespace optbench::cli
