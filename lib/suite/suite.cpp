#include "lib/suite/suite.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "lib/core/errors.h"
#include "lib/core/io/user_json.h"
#include "lib/core/text.h"
#include "lib/subject/python/python_subject.h"
#include "lib/suite/axes/comma_lists.h"

namespace optbench::suite {
namespace {

namespace fs = std::filesystem;

// From {"pattern": ..., "lr": ..., "match_type": ...}.
std::string override_text(const Json& given) {
  const Json rule = with_lowercase_keys(given);
  const std::vector<std::string> keys{"pattern", "lr", "match_type"};
  for (const auto& entry : rule.items()) {
    if (std::ranges::count(keys, entry.key()) > 0) continue;
    throw InputError(
        fmt::format("unknown key {}; {}", quote(entry.key()), suggest(entry.key(), keys)));
  }
  const auto text = [&](const char* key, const Json& fallback) {
    const Json value = rule.value(key, fallback);
    if (!value.is_string() && !value.is_number())
      throw InputError(fmt::format("{} needs a '{}'", excerpt(rule), key));
    return scalar_text(value);
  };
  return fmt::format("{}={}",
                     NamePattern(text("pattern", {}), text("match_type", "contains")).text(),
                     text("lr", {}));
}

class SuiteParser {
 public:
  SuiteParser(std::string origin, fs::path folder)
      : origin_(std::move(origin)), folder_(std::move(folder)) {}

  Suite parse(const Json& given, const std::string& default_name) const {
    const Json root = plain(given);
    const std::vector<std::string> own_keys{"format",      "version", "name",
                                            "description", "cases",   "xfail"};
    if (lowercase(scalar_text(root.value("format", Json("optbench-suite")))) != "optbench-suite") {
      fail("format",
           fmt::format("it is {}; the only choice is optbench-suite", excerpt(root["format"])));
    }
    if (parse_count(scalar_text(root.value("version", Json(1)))) != 1) {
      fail("version",
           fmt::format("it is {}; this optbench reads version 1", excerpt(root["version"])));
    }
    Suite suite;
    suite.name = root.contains("name") ? text_at(root, "", "name") : default_name;
    if (root.contains("description")) suite.description = text_at(root, "", "description");
    suite.shared = axes_in(root, "", own_keys);
    for_each_object(root, "cases", [&](const Json& product, const std::string& prefix) {
      suite.products.push_back(axes_in(product, prefix, {}));
    });
    if (root.contains("cases") && suite.products.empty()) fail("cases", "the list is empty");
    if (suite.products.empty()) suite.products.emplace_back();
    for_each_object(root, "xfail", [&](const Json& rule, const std::string& prefix) {
      suite.expected_failures.push_back(expected_failure(rule, prefix));
    });
    return suite;
  }

 private:
  [[noreturn]] void fail(const std::string& key, std::string_view cause) const {
    throw InputError(fmt::format("{}: key {}: {}", origin_, quote(key), cause));
  }

  Json plain(const Json& object) const {
    try {
      return with_lowercase_keys(object);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", origin_, error.what()));
    }
  }

  std::string text_at(const Json& object, const std::string& prefix, const std::string& key) const {
    if (!object.contains(key) || !object[key].is_string() ||
        object[key].get_ref<const std::string&>().empty()) {
      fail(prefix + key, "it must be a string that is not empty");
    }
    return object[key].get<std::string>();
  }

  template <class Visit>
  void for_each_object(const Json& root, const std::string& key, Visit visit) const {
    if (!root.contains(key)) return;
    const Json list = root[key].is_array() ? root[key] : Json::array({root[key]});
    if (list.size() > kMaxCases)
      fail(key, fmt::format("it has more than {} entries", with_commas(kMaxCases)));
    for (size_t index = 0; index < list.size(); ++index) {
      const std::string place = fmt::format("{}[{}]", key, index);
      if (!list[index].is_object())
        fail(place, "it must be an object, not " + excerpt(list[index]));
      visit(plain(list[index]), place + ".");
    }
  }

  bool is_path(const Axis& axis, const std::string& text) const {
    if (axis.name == "subject") return !subject::factory_file(text).empty();
    if (axis.name == "model") return !text.empty() && !workload::is_literal_model(text);
    const std::vector<std::string>& patterns = axis.domain.choices;
    std::error_code ignored;
    return std::ranges::count(patterns, lowercase(text)) == 0 && !text.empty() &&
           fs::is_directory(folder_ / text, ignored);
  }

  // A path is relative to the suite file.
  void add_with_paths_resolved(const Axis& axis, std::string text,
                               std::vector<std::string>& items) const {
    if (axis.name != "model" && axis.name != "grads" && axis.name != "subject")
      return items.push_back(std::move(text));
    const auto path_start = [](const std::string& word) {
      return word.starts_with(workload::kTransformersPrefix) ? workload::kTransformersPrefix.size()
                                                             : 0;
    };
    const size_t start = path_start(text);
    if (const char* home = std::getenv("HOME"); home != nullptr && text.substr(start, 2) == "~/")
      text.replace(start, 1, home);
    std::error_code ignored;
    const bool is_one_path = fs::exists(folder_ / text.substr(start), ignored);
    if (!is_one_path) require_plain_list(axis, text);
    for (const std::string& part : is_one_path ? std::vector{text} : split(text, ',')) {
      const size_t at = path_start(part);
      items.push_back(
          is_path(axis, part) ? part.substr(0, at) + (folder_ / part.substr(at)).string() : part);
    }
  }

  std::vector<std::string> values_of(const Axis& axis, const Json& given) const {
    std::vector<std::string> items;
    if (given == Json::array() && axis.domain.description.starts_with("none, or one list"))
      return {"none"};
    for (const Json& item : given.is_array() ? given : Json::array({given})) {
      if (item.is_object() && axis.name == "lr_overrides") {
        items.push_back(override_text(item));
        continue;
      }
      const bool means_none = item.is_null() && axis.domain.description.starts_with("none");
      if (item.is_structured() || (item.is_null() && !means_none)) {
        throw InputError(
            fmt::format("{} is not a value; it takes {}", excerpt(item), axis.domain.description));
      }
      add_with_paths_resolved(axis, means_none ? "none" : scalar_text(item), items);
    }
    return parse_values(axis, items);
  }

  AxisLists axes_in(const Json& object, const std::string& prefix,
                    std::vector<std::string> other_keys) const {
    AxisLists lists;
    for (auto entry = object.begin(); entry != object.end(); ++entry) {
      if (std::ranges::count(other_keys, entry.key()) > 0) continue;
      const Axis* axis = find_axis(entry.key());
      if (axis == nullptr) {
        for (std::string& name : axis_names()) other_keys.push_back(std::move(name));
        fail(prefix + entry.key(), "unknown key; " + suggest(entry.key(), other_keys));
      }
      if (lists.contains(axis->name))
        fail(prefix + entry.key(), fmt::format("{} is given twice", axis->name));
      try {
        lists[axis->name] = values_of(*axis, *entry);
      } catch (const InputError& error) {
        fail(prefix + entry.key(), error.what());
      }
    }
    return lists;
  }

  ExpectedFailure expected_failure(const Json& rule, const std::string& prefix) const {
    const std::vector<std::string> keys{"check", "reason", "when", "may_pass"};
    for (const auto& entry : rule.items()) {
      if (std::ranges::count(keys, entry.key()) > 0) continue;
      fail(prefix + entry.key(), "unknown key; " + suggest(entry.key(), keys));
    }
    ExpectedFailure expected{
        lowercase(text_at(rule, prefix, "check")), text_at(rule, prefix, "reason"), {}};
    const std::vector<std::string>& checks = verify::check_names();
    if (std::ranges::count(checks, expected.check) == 0) {
      fail(prefix + "check", fmt::format("unknown check {}; {}", quote(expected.check),
                                         suggest(expected.check, checks)));
    }
    const Json when = rule.value("when", Json::object());
    if (!when.is_object()) fail(prefix + "when", "it must be an object, not " + excerpt(when));
    expected.when = axes_in(when, prefix + "when.", {});
    const Json may_pass = rule.value("may_pass", Json(false));
    if (!may_pass.is_boolean())
      fail(prefix + "may_pass", "it must be true or false, not " + excerpt(may_pass));
    expected.may_pass = may_pass.get<bool>();
    return expected;
  }

  std::string origin_;
  fs::path folder_;
};

}  // namespace

Suite load_suite(const std::string& name_or_path) {
  std::vector<std::string> names;
  for (const BuiltInSuite& built_in : built_in_suites()) {
    const std::string& name = names.emplace_back(built_in.name);
    if (lowercase(name_or_path) != name) continue;
    return SuiteParser(name, {}).parse(parse_user_json(built_in.text, name), name);
  }
  const fs::path path = name_or_path;
  std::error_code ignored;
  if (!fs::exists(path, ignored)) {
    throw InputError(fmt::format("{} is not a file or a built-in suite; {}", quote(name_or_path),
                                 suggest(name_or_path, names)));
  }
  Suite suite = SuiteParser(printable(name_or_path), path.parent_path())
                    .parse(read_json_object(path), path.stem().string());
  suite.file = path;
  return suite;
}

}  // namespace optbench::suite
