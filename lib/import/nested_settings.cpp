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
    for (const auto& [key, setting] : flat_) {
      int hops = 0;
      settings.add(resolved(setting, hops));
    }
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

  // The text's parts between the commas that are outside any ${...}.
  static std::vector<std::string> arguments_in(std::string_view text) {
    std::vector<std::string> parts(1);
    int depth = 0;
    for (const char letter : text) {
      if (letter == '{') ++depth;
      if (letter == '}') --depth;
      if (letter == ',' && depth == 0) {
        parts.emplace_back();
      } else if (letter != ' ') {
        parts.back() += letter;
      }
    }
    return parts;
  }

  // The key that a reference names, or null. NeMo's launcher puts its files under `training`.
  const Setting* referent(const std::string& place, std::string_view reference) const {
    constexpr std::string_view kLaunched = "training.";
    auto found = flat_.find(target_of(place, reference));
    if (found == flat_.end() && reference.starts_with(kLaunched))
      found = flat_.find(plain_key(reference.substr(kLaunched.size())));
    return found == flat_.end() ? nullptr : &found->second;
  }

  // NOLINTBEGIN(misc-no-recursion): `hops` limits the depth
  // NeMo's ${multiply:A,B}; none if a factor is not known.
  std::optional<std::string> product_of(const std::string& place, std::string_view factors,
                                        int& hops) {
    double product = 1;
    for (const std::string& text : arguments_in(factors)) {
      const Setting factor = resolved({place, text}, hops);
      const std::optional<double> number = parse_number(factor.value.value_or(""));
      if (!number || !factor.why_unknown.empty()) return std::nullopt;
      product *= *number;
    }
    return number_text(product);
  }

  // Replaces the setting's value, which is ${reference}, and moves `place` to the key that has the
  // new value. Returns false if it cannot.
  bool follow(std::string reference, std::string& place, Setting& setting, int& hops) {
    const size_t colon = reference.find(':');
    const std::string resolver = colon == std::string::npos ? "" : reference.substr(0, colon);
    reference.erase(0, colon + 1);
    if (resolver == "oc.env" || resolver == "env") {
      from_environment(reference, setting);
      return true;
    }
    std::optional<std::string> value;
    if (resolver == "multiply") value = product_of(place, reference, hops);
    if (resolver.empty()) value = answers_.for_variable(reference);
    const std::vector<std::string> parts = arguments_in(reference);
    const bool selects = resolver == "oc.select";
    const Setting* target = resolver.empty() || selects ? referent(place, parts[0]) : nullptr;
    if (!value && target != nullptr) {
      // Many references to one long value would take far more memory than the file.
      if (target->value && target->value->size() > kLongestKey) return false;
      place = target->key;
      setting.value = target->value;
      return true;
    }
    if (selects && parts.size() == 2) value = parts[1];
    if (value) setting.value = value;
    return value.has_value();
  }

  Setting resolved(Setting setting, int& hops) {
    std::string place = setting.key;
    while (setting.value && setting.why_unknown.empty()) {
      const std::string value = setting.value.value_or("");
      if (value == "???" || lowercase(value) == "auto")
        setting.why_unknown = fmt::format("it is {}, for the trainer to fill in", quote(value));
      if (value.find("${") == std::string::npos) break;
      const bool is_whole =
          value.starts_with("${") && value.ends_with('}') && value.size() <= kLongestKey &&
          (value.find('}') == value.size() - 1 || value.find(':') < value.find('}'));
      if (!is_whole || ++hops > kMostReferences ||
          !follow(value.substr(2, value.size() - 3), place, setting, hops))
        setting.why_unknown = fmt::format("{} cannot be worked out", quote(value));
    }
    return setting;
  }
  // NOLINTEND(misc-no-recursion)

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
