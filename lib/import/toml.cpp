#include "lib/import/toml.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::importer {
namespace {

// toml++ limits the nesting of brackets, but recurses without a limit over the tables that the
// parts of a dotted key make.
constexpr int64_t kMostTomlDots = 4000;

// NOLINTNEXTLINE(misc-no-recursion): `depth` limits it
Json json_of(const toml::node& node, size_t depth) {
  if (depth > kMaxJsonDepth)
    throw InputError(
        fmt::format("line {}: nested more than {} deep", node.source().begin.line, kMaxJsonDepth));
  if (const toml::table* table = node.as_table()) {
    Json object = Json::object();
    for (const auto& entry : *table)
      object[std::string(entry.first.str())] = json_of(entry.second, depth + 1);
    return object;
  }
  if (const toml::array* array = node.as_array()) {
    Json list = Json::array();
    for (const toml::node& item : *array) list.push_back(json_of(item, depth + 1));
    return list;
  }
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  if (const auto* whole = node.as_integer()) return std::to_string(whole->get());
  if (const auto* real = node.as_floating_point()) return number_text(real->get());
  return "a date or a time";
}

}  // namespace

Json parse_toml(std::string_view text) {
  if (std::ranges::count(text, '.') > kMostTomlDots)
    throw InputError(fmt::format("it has more than {} dots, and so may be nested too deep",
                                 with_commas(kMostTomlDots)));
  try {
    return json_of(toml::parse(text), 0);
  } catch (const toml::parse_error& error) {
    throw InputError(fmt::format("line {}: not TOML: {}", error.source().begin.line,
                                 printable(error.description())));
  }
}

}  // namespace optbench::importer
