#include "lib/import/nested_settings.h"

#include <fmt/format.h>

#include <map>

#include "lib/core/text.h"

namespace optbench::importer {
namespace {

constexpr size_t kLongestKey = 1000;
constexpr int kMostReferences = 16;

class Flattening {
 public:
  Flattening(const Json& root, Answers& answers) : answers_(answers) { flatten(root, ""); }

  void add_to(Settings& settings) {
    for (const auto& [key, setting] : flat_) settings.add(resolved(setting));
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion): the JSON and YAML readers limit the depth
  void flatten(const Json& value, const std::string& key) {
    if (key.size() > kLongestKey)
      throw InputError(
          fmt::format("key {} has more than {} characters", quote(key), with_commas(kLongestKey)));
    const std::string prefix = key.empty() ? "" : key + ".";
    if (value.is_array() && value.size() == 1) return flatten(value[0], key);
    // How NeMo and Megatron-Bridge save a constant, such as torch.bfloat16.
    if (value.is_object() && value.size() == 2 && value.contains("_call_") &&
        value.contains("_target_"))
      return flatten(value["_target_"], key);
    if (value.is_structured()) {
      for (const auto& item : value.items()) flatten(item.value(), prefix + item.key());
      return;
    }
    if (flat_.size() == kMaxSettings)
      throw InputError(fmt::format("it has more than {} keys", with_commas(kMaxSettings)));
    const Setting setting{key, value.is_null() ? std::nullopt : std::optional(scalar_text(value))};
    if (!flat_.emplace(plain_key(key), setting).second)
      throw InputError(fmt::format("key {} appears twice", quote(key)));
  }

  // From ${.sibling} or ${..uncle}, or from the root.
  static std::string target_of(std::string key, std::string_view reference) {
    if (!reference.starts_with('.')) return plain_key(reference);
    for (; reference.starts_with('.'); reference.remove_prefix(1))
      key.resize(key.rfind('.') == std::string::npos ? 0 : key.rfind('.'));
    return plain_key(fmt::format("{}{}{}", key, key.empty() ? "" : ".", reference));
  }

  Setting resolved(Setting setting) {
    std::string place = setting.key;
    for (int hops = 0; setting.value && setting.why_unknown.empty(); ++hops) {
      const std::string value = *setting.value;
      if (value == "???" || lowercase(value) == "auto")
        setting.why_unknown = fmt::format("it is {}, for the trainer to fill in", quote(value));
      if (value.find("${") == std::string::npos) break;
      const bool is_whole = value.starts_with("${") && value.find('}') == value.size() - 1;
      const std::string reference = is_whole ? value.substr(2, value.size() - 3) : ":";
      const auto target = flat_.find(target_of(place, reference));
      if (reference.starts_with("oc.env:") || reference.starts_with("env:")) {
        from_environment(reference.substr(reference.find(':') + 1), setting);
      } else if (const auto answer = is_whole ? answers_.for_variable(reference) : std::nullopt;
                 answer && hops < kMostReferences) {
        setting.value = answer;
      } else if (target == flat_.end() || hops >= kMostReferences ||
                 target->second.value.value_or("").size() > kLongestKey) {
        setting.why_unknown = fmt::format("{} cannot be worked out", quote(value));
      } else {
        place = target->first;
        setting.value = target->second.value;
      }
    }
    return setting;
  }

  void from_environment(const std::string& arguments, Setting& setting) {
    const std::vector<std::string> parts = split(arguments, ',');
    setting.value = answers_.for_variable(parts[0]);
    if (!setting.value && parts.size() == 2) setting.value = parts[1];
    if (setting.value && setting.value->find("${") == std::string::npos) return;
    setting.why_unknown = fmt::format("${} is not set", printable(parts[0].substr(0, kLongestKey)));
    setting.variable = parts[0];
  }

  Answers& answers_;
  std::map<std::string, Setting> flat_;
};

}  // namespace

void add_nested(const Json& root, Answers& answers, Settings& settings) {
  Flattening(root, answers).add_to(settings);
}

}  // namespace optbench::importer
