#include "lib/verify/allowances.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::verify {
namespace {

constexpr std::array kAllowableNames{
    "untrained",      "skips",       "zero-gradients",  "lost-updates", "clipping",
    "edits",          "fresh-state", "new-settings",    "new-lr",       "discarded-passes",
    "gradient-edits", "unshared",    "unused-settings", "own-pace"};

Allowable allowable_named(const std::string& name) {
  std::string word = lowercase(name);
  std::replace(word.begin(), word.end(), '_', '-');
  const auto* found = std::find(kAllowableNames.begin(), kAllowableNames.end(), word);
  if (found == kAllowableNames.end())
    throw InputError(
        fmt::format("--allow: unknown kind {}; {}", quote(name), suggest(name, allowable_names())));
  return static_cast<Allowable>(found - kAllowableNames.begin());
}

}  // namespace

bool is_of_whole_job(Allowable kind) {
  return kind == Allowable::skips || kind == Allowable::zero_gradients ||
         kind == Allowable::clipping || kind == Allowable::new_lr ||
         kind == Allowable::discarded_passes || kind == Allowable::unused_settings ||
         kind == Allowable::own_pace;
}

std::string_view name_of(Allowable kind) { return kAllowableNames.at(static_cast<size_t>(kind)); }

std::vector<std::string> allowable_names() {
  return {kAllowableNames.begin(), kAllowableNames.end()};
}

Allowances::Allowances(const std::vector<std::string>& declarations) {
  for (const std::string& text : declarations) {
    const size_t colon = text.find(':');
    const bool has_tensors = colon != std::string::npos;
    for (const std::string& name : split(text.substr(0, colon), ',')) {
      const Allowable kind = allowable_named(name);
      if (has_tensors && is_of_whole_job(kind))
        throw InputError(
            fmt::format("--allow: {} is of the whole job, and takes no tensors", name_of(kind)));
      for (const std::string& pattern : split(has_tensors ? text.substr(colon + 1) : "*", ',')) {
        if (pattern.empty())
          throw InputError(fmt::format("--allow: {} lacks a tensor's name", quote(text)));
        patterns_.emplace_back(kind, pattern);
      }
    }
  }
}

bool Allowances::covers(Allowable kind, const std::string& tensor) const {
  return std::any_of(patterns_.begin(), patterns_.end(), [&](const auto& entry) {
    const std::string& pattern = entry.second;
    return entry.first == kind &&
           (pattern == tensor || fnmatch(pattern.c_str(), tensor.c_str(), 0) == 0 ||
            fnmatch((pattern + ".*").c_str(), tensor.c_str(), 0) == 0);
  });
}

}  // namespace optbench::verify
