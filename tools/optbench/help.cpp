#include "tools/optbench/help.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "lib/report/terminal/catalogue.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::cli {
namespace {

using report::definition;
using report::paragraph;

constexpr const char* kExitStatuses =
    "Exit status: 0 all passed, 1 a failure or a regression, 2 bad usage or input, 3 no verdict.\n";

std::string examples_text(const std::vector<HelpExample>& examples) {
  std::string text;
  for (const HelpExample& example : examples)
    text += fmt::format("  # {}\n  {}\n", example.purpose, example.command);
  return text;
}

std::string opening_text(const CommandPage& page) {
  return fmt::format("Usage: {}\n\n{}\nExamples\n{}", usage_of(page),
                     paragraph("", page.description), examples_text(page.examples));
}

std::string flag_text(const FlagHelp& flag) {
  std::string text = flag.meaning;
  // A list of an axis's values is worth its room only where they are all words.
  if (flag.axis != nullptr && flag.axis->domain.type == suite::ValueType::text &&
      flag.axis->domain.description.size() <= report::kPageWidth - report::kFlagColumn)
    text += fmt::format(" [{}]", flag.axis->domain.description);
  if (!flag.fallback.empty()) text += fmt::format(" (default {})", flag.fallback);
  return definition(flag.placeholder.empty() ? flag.name : flag.name + " " + flag.placeholder, text,
                    report::kFlagColumn);
}

}  // namespace

std::string overview_text() {
  constexpr size_t kSummaryColumn = 14;
  std::string text =
      "optbench tells whether a training step is right, whether its precision is enough, and what "
      "it costs.\n\nWhere to start\n" +
      examples_text(first_steps()) + "\nSubcommands\n";
  for (const CommandPage& page : command_pages())
    text += definition(page.name, page.summary, kSummaryColumn);
  return text +
         "\noptbench COMMAND --help has examples and the common flags, and --help-all has every "
         "flag.\noptbench --version prints the version. The manual is the docs folder of "
         "optbench's source.\n" +
         kExitStatuses;
}

std::string usage_of(const CommandPage& page) {
  return fmt::format("optbench {}{}{}", page.name, page.arguments.empty() ? "" : " ",
                     page.arguments);
}

std::string short_help(const CommandPage& page, const std::vector<FlagHelp>& flags) {
  std::string text = opening_text(page);
  if (page.common_flags.empty()) return text;
  text += "\nCommon flags\n";
  for (const std::string_view name : page.common_flags) {
    const auto found = std::ranges::find(flags, name, &FlagHelp::name);
    if (found == flags.end()) throw std::logic_error(fmt::format("no flag {}", name));
    text += flag_text(*found);
  }
  text += "\n";
  if (flags.size() > page.common_flags.size())
    text += fmt::format("optbench {} --help-all has all {} flags.\n", page.name, flags.size());
  return text + kExitStatuses;
}

std::string long_help(const CommandPage& page, const std::vector<FlagHelp>& flags) {
  std::vector<std::pair<std::string, std::string>> groups;  // each with its flags' lines
  for (const FlagHelp& flag : flags) {
    if (flag.axis != nullptr) continue;
    auto group = std::ranges::find(groups, flag.group, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.emplace(groups.end(), flag.group, "");
    group->second += flag_text(flag);
  }
  std::string text = opening_text(page);
  for (const auto& [group, lines] : groups) text += fmt::format("\n{}\n{}", group, lines);
  return text;
}

}  // namespace optbench::cli
