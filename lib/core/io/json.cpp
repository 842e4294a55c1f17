#include "lib/core/io/json.h"

#include <fmt/format.h>

#include <set>
#include <vector>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

// Enough for the safetensors header of a model with a million tensors, and its metadata key.
constexpr size_t kMostKeys = 1'000'001;

// A first pass that builds nothing, and refuses repeated keys and deep nesting. nlohmann's parser
// keeps the last of two equal keys, and its callback form takes quadratic time on a large object.
class Screening : public nlohmann::json_sax<Json> {
 public:
  explicit Screening(std::string_view origin) : origin_(origin) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) fail(fmt::format("key {} appears twice", quote(name)));
    if (keys_.back().size() > kMostKeys) fail("an object has more than a million keys");
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::detail::exception& error) override {
    fail(cause_of(error));
  }

 private:
  bool enter() {
    if (keys_.size() == kMaxJsonDepth) fail(fmt::format("nested more than {} deep", kMaxJsonDepth));
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError(fmt::format("{}: {}", origin_, cause));
  }

  std::string_view origin_;
  std::vector<std::set<std::string>> keys_;
};

template <class T>
T value_at(const Json& object, const std::string& key, std::optional<T> fallback,
           std::optional<T> (*parse)(std::string_view), std::string_view kind) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) {
    if (fallback) return *fallback;
    throw InputError(fmt::format("key '{}' is missing", key));
  }
  if (const std::optional<T> value = parse(scalar_text(*found))) return *value;
  throw InputError(fmt::format("key '{}' must be {}, not {}", key, kind, excerpt(*found)));
}

}  // namespace

void screen_json(std::string_view text, std::string_view origin) {
  // The parser would take a zero byte for the end, and ignore the rest.
  if (text.find('\0') != std::string_view::npos) {
    throw InputError(
        fmt::format("{}: not UTF-8 text (it has zero bytes); save it as UTF-8", origin));
  }
  Screening screening(origin);
  Json::sax_parse(text, &screening);
}

Json parse_json(std::string_view text, std::string_view origin) {
  screen_json(text, origin);
  return Json::parse(text);
}

Json require_object(Json value, std::string_view origin) {
  if (!value.is_object()) {
    throw InputError(fmt::format("{}: expected a JSON object, not {}", origin, excerpt(value)));
  }
  return value;
}

Json parse_json_object(std::string_view text, std::string_view origin) {
  return require_object(parse_json(text, origin), origin);
}

Json with_lowercase_keys(const Json& object) {
  Json result = Json::object();
  for (const auto& item : object.items()) {
    if (!result.emplace(lowercase(item.key()), item.value()).second)
      throw InputError(fmt::format("key {} appears twice", quote(lowercase(item.key()))));
  }
  return result;
}

std::string scalar_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : to_json_text(value);
}

double number_at(const Json& object, const std::string& key, std::optional<double> fallback) {
  return value_at(object, key, fallback, &parse_number, "a number");
}

bool flag_at(const Json& object, const std::string& key, std::optional<bool> fallback) {
  return value_at(object, key, fallback, &parse_boolean, "true or false");
}

std::vector<double> numbers_at(const Json& object, const std::string& key) {
  const Json list = object.value(key, Json());
  if (!list.is_array())
    throw InputError(fmt::format("key '{}' must be a list of numbers, not {}", key, excerpt(list)));
  std::vector<double> numbers;
  for (const Json& item : list)
    numbers.push_back(item.is_number() ? item.get<double>() : number_at({{key, item}}, key));
  return numbers;
}

std::string cause_of(const Json::exception& error) {
  const std::string_view message = error.what();
  return printable(message.substr(message.find("] ") + 2, 300));
}

std::string excerpt(const Json& value) {
  constexpr size_t kLength = 80;
  const std::string text = to_json_text(value);
  return printable(text.substr(0, kLength)) + (text.size() > kLength ? "..." : "");
}

}  // namespace optbench
