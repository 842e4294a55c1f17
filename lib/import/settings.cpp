#include "lib/import/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "lib/core/text.h"

namespace optbench::importer {

bool is_null(const std::string& value) {
  return lowercase(value) == "null" || value == "None" || value == "~";
}

bool is_off(const std::string& value) {
  const std::string word = lowercase(value);
  return word.empty() || word == "none" || word == "inf" || word == ".inf" ||
         parse_number(word) == 0 || !parse_boolean(word).value_or(true);
}

bool Settings::add(Setting setting, bool overrides) {
  if (settings_.size() == kMaxSettings)
    throw InputError(fmt::format("it has more than {} keys", with_commas(kMaxSettings)));
  const auto [place, is_new] = settings_.emplace(plain_key(setting.key), setting);
  Setting& earlier = place->second;
  if (is_new) order_.push_back(place->first);
  if (is_new || !earlier.why_unknown.empty()) return false;
  if (!setting.why_unknown.empty()) {
    earlier = std::move(setting);
    return false;
  }
  if (earlier.value == setting.value) return false;
  if (overrides) {
    earlier = std::move(setting);
  } else {
    earlier.why_unknown =
        fmt::format("it is given twice, as {} and as {}", quote(earlier.value.value_or("null")),
                    quote(setting.value.value_or("null")));
  }
  return overrides;
}

const Setting* Settings::at(const std::string& key) const {
  const auto found = settings_.find(key);
  return found == settings_.end() ? nullptr : &found->second;
}

bool Settings::has_section(const std::string& prefix) const {
  const auto next = settings_.lower_bound(prefix);
  return next != settings_.end() && next->first.starts_with(prefix);
}

bool Settings::is_auto(const std::string& key) const {
  const Setting* setting = at(key);
  return setting != nullptr && lowercase(setting->value.value_or("")) == "auto";
}

void Settings::define(const std::vector<FieldKeys>& table) {
  for (const FieldKeys& row : table) {
    if (!row.keys.empty()) alias(row.field, split(row.keys, ' '));
    assumed_.erase(row.field);
    if (row.fallback != nullptr) assume(row.field, row.fallback);
  }
}

void Settings::imply_from(const std::string& field, const std::string& value,
                          const std::string& cause) {
  used_keys();
  is_on(cause);
  const std::vector<std::string> keys = used_keys();
  imply(field, value, keys.empty() ? "" : keys.front());
}

void Settings::imply(const std::string& field, const std::string& value,
                     const std::string& source) {
  implied_[field] = {source, value};
}

std::optional<std::string> Settings::text(const std::string& field) {
  std::vector<std::string> keys = aliases_[field];
  for (const std::string& prefix : prefixes_) keys.push_back(prefix + field);
  asked_.insert(keys.begin(), keys.end());
  std::optional<std::string> answer = answers_.for_key(field);
  const Setting* found = implied_.contains(field) ? &implied_.at(field) : nullptr;
  for (const std::string& key : keys) {
    if (std::optional<std::string> other = answers_.for_key(key)) answer = std::move(other);
    const Setting* setting = at(key);
    if (found == nullptr && setting != nullptr &&
        (!setting->why_unknown.empty() || !is_null(setting->value.value_or("null"))))
      found = setting;
  }
  if (answer) {
    used_.push_back("--set " + field);
    if (found != nullptr) replaced.insert(found->key);
    if (!is_null(*answer)) return answer;
  } else if (found != nullptr) {
    if (!found->key.empty()) used_.push_back(found->key);
    const std::string value(trimmed(found->value.value_or("")));
    if (found->why_unknown.empty()) return is_null(value) ? std::nullopt : std::optional(value);
    throw Unresolved(fmt::format("{}: {}", printable(found->key), found->why_unknown),
                     found->variable.empty() ? plain_key(found->key) : found->variable);
  }
  return assumed_.contains(field) ? std::optional(assumed_.at(field)) : std::nullopt;
}

void Settings::refuse(const std::string& value, const char* kind) const {
  throw Unresolved(fmt::format("{}: {} is not {}",
                               printable(used_.empty() ? "a default" : used_.back()), quote(value),
                               kind));
}

std::string Settings::word(const std::string& field, const std::string& fallback) {
  return lowercase(text(field).value_or(fallback));
}

bool Settings::flag(const std::string& field, bool fallback) {
  const std::optional<std::string> value = text(field);
  if (value && !parse_boolean(*value)) refuse(*value, "true or false");
  return value ? *parse_boolean(*value) : fallback;
}

std::optional<double> Settings::real(const std::string& field) {
  const std::optional<std::string> value = text(field);
  if (value && !parse_number(*value)) refuse(*value, "a number");
  return value ? parse_number(*value) : std::nullopt;
}

std::optional<int64_t> Settings::count(const std::string& field) {
  const std::optional<std::string> value = text(field);
  if (!value) return std::nullopt;
  const std::optional<uint64_t> number = parse_count(*value);
  if (!number || *number >= uint64_t{1} << 53) refuse(*value, "a whole number");
  return static_cast<int64_t>(*number);
}

bool Settings::is_on(const std::string& field) {
  try {
    return !is_off(word(field, "none"));
  } catch (const Unresolved&) {
    return true;
  }
}

std::vector<std::string> Settings::used_keys() {
  std::vector<std::string> keys;
  for (std::string& key : std::exchange(used_, {})) {
    if (std::ranges::count(keys, key) == 0) keys.push_back(std::move(key));
  }
  return keys;
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> all;
  all.reserve(order_.size());
  for (const std::string& key : order_) all.push_back(settings_.at(key).key);
  return all;
}

std::vector<Setting> Settings::unread() const {
  std::vector<Setting> all;
  for (const std::string& key : order_) {
    if (!asked_.contains(key)) all.push_back(settings_.at(key));
  }
  return all;
}

void Settings::refuse_unknown(const std::vector<std::string>& closed) const {
  for (const std::string& section : closed) {
    std::vector<std::string> choices;
    for (const std::string& known : asked_) {
      if (known.starts_with(section)) choices.push_back(known.substr(section.size()));
    }
    for (const auto& [key, setting] : settings_) {
      if (!key.starts_with(section) || asked_.contains(key) || answers_.for_key(key)) continue;
      throw InputError(fmt::format(
          "unknown key {}; {}. If it is meant, leave it out with --set {}=null", quote(setting.key),
          suggest(key.substr(section.size()), choices), printable(key.substr(0, 200))));
    }
  }
}

}  // namespace optbench::importer
