// A recipe's keys and values, flat, whatever kind of file they came from. They are looked up by
// *field*: one name for a setting that frameworks keep under several keys.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/core/errors.h"
#include "lib/import/answers.h"

namespace optbench::importer {

inline constexpr size_t kMaxSettings = 100'000;

// A value that the recipe does not determine. It ends the command only if the value is needed, and
// no flag gives it.
class Unresolved : public InputError {
 public:
  explicit Unresolved(const std::string& cause, std::string settable = "")
      : InputError(cause), name(std::move(settable)) {}

  std::string name;  // what --set could give, if anything
};

struct Setting {
  std::string key;                   // as it is written; nested ones are joined with dots
  std::optional<std::string> value;  // none: null
  std::string why_unknown = {};      // empty if the value is known
  std::string variable = {};         // the shell or environment variable that would settle it
};

// A row of a framework's table of fields.
struct FieldKeys {
  std::string field;
  std::string keys;                // separated by spaces; the first that the file has wins
  const char* fallback = nullptr;  // the framework's default
};

bool is_null(const std::string& value);
// Whether the value is false, 0, none or infinity.
bool is_off(const std::string& value);

class Settings {
 public:
  explicit Settings(Answers& answers) : answers_(answers) {}

  // A key that comes again with another value becomes unknown, unless `overrides` says that the
  // later value wins. Returns whether a value was overridden.
  bool add(Setting setting, bool overrides = false);
  // These three take a key as the file has it, in plain spelling.
  const Setting* at(const std::string& key) const;
  bool has_section(const std::string& prefix) const;
  bool is_auto(const std::string& key) const;
  // The field's key under the first prefix.
  std::string key_of(const std::string& field) const { return prefixes_.at(0) + field; }
  Answers& answers() { return answers_; }

  // A field is the first of its aliases that is there, then itself under each prefix.
  void look_in(std::vector<std::string> prefixes) { prefixes_ = std::move(prefixes); }
  void alias(const std::string& field, std::vector<std::string> keys) {
    aliases_[field] = std::move(keys);
  }
  // Gives a field the value that it has if no key sets it.
  void assume(const std::string& field, const std::string& value) { assumed_[field] = value; }
  // Sets each field's aliases and its assumed value, in place of any earlier ones.
  void define(const std::vector<FieldKeys>& table);
  // Gives a field a value that wins over its own keys, because the key `source` implies it. With no
  // source, the value is the framework's default.
  void imply(const std::string& field, const std::string& value, const std::string& source);
  // The same, where the source is the key that gives the field `cause`.
  void imply_from(const std::string& field, const std::string& value, const std::string& cause);

  // These look up a field. Each throws Unresolved if its value is unknown, or of the wrong type.
  std::optional<std::string> text(const std::string& field);
  std::string word(const std::string& field, const std::string& fallback);  // in lower case
  bool flag(const std::string& field, bool fallback = false);
  std::optional<double> real(const std::string& field);
  std::optional<int64_t> count(const std::string& field);
  // Whether the field's value is unknown, or anything but false, 0, none or infinity.
  bool is_on(const std::string& field);

  // The keys that lookups have used since the last call, as they are written.
  std::vector<std::string> used_keys();
  std::vector<std::string> keys() const;
  // The settings that no lookup has asked for, in the file's order.
  std::vector<Setting> unread() const;

  // Throws InputError for a key that starts with one of the `closed` prefixes and was never looked
  // up.
  void refuse_unknown(const std::vector<std::string>& closed) const;

  std::set<std::string>
      replaced;  // keys that a flag, --set or a stand-in overrides, as they are written

 private:
  [[noreturn]] void refuse(const std::string& value, const char* kind) const;

  Answers& answers_;
  std::map<std::string, Setting> settings_;  // by plain key
  std::vector<std::string> order_;
  std::vector<std::string> prefixes_{""};
  std::map<std::string, std::vector<std::string>> aliases_;
  std::map<std::string, std::string> assumed_;
  std::map<std::string, Setting> implied_;
  std::set<std::string> asked_;
  std::vector<std::string> used_;
};

}  // namespace optbench::importer
