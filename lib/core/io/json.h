// Strict JSON, in which a repeated key is an error, and typed access to its values. Files that
// people write are read with user_json.h.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace optbench {

using Json = nlohmann::json;

inline constexpr size_t kMaxJsonDepth = 64;

// Throws InputError unless the text is one JSON value, with no repeated key and no nesting beyond
// kMaxJsonDepth. Here and below, `origin` names the file at the start of the message.
void screen_json(std::string_view text, std::string_view origin);
// Screens the text, and parses it.
Json parse_json(std::string_view text, std::string_view origin);
Json parse_json_object(std::string_view text, std::string_view origin);
// Returns the value if it is an object, and throws InputError if not.
Json require_object(Json value, std::string_view origin);

// A copy of the object with its top-level keys in lower case. Throws InputError if two keys differ
// only in case.
Json with_lowercase_keys(const Json& object);

// A string's content, without quotes; or any other value as JSON.
std::string scalar_text(const Json& value);

// The value of `key`, which may also be written as a string, such as "1e-4". A key that is null or
// missing has the fallback, if there is one. Anything else is an InputError that names the key.
double number_at(const Json& object, const std::string& key, std::optional<double> fallback = {});
bool flag_at(const Json& object, const std::string& key, std::optional<bool> fallback = {});
std::vector<double> numbers_at(const Json& object, const std::string& key);

// nlohmann's message, without its "[json.exception...]" prefix.
std::string cause_of(const Json::exception& error);

// The start of a value's JSON text, short enough to quote in a message.
std::string excerpt(const Json& value);

// Serialises a value. Invalid UTF-8 in a string becomes U+FFFD, where dump() would throw.
template <class AnyJson>
std::string to_json_text(const AnyJson& value, int indent = -1) {
  return value.dump(indent, ' ', false, AnyJson::error_handler_t::replace);
}

}  // namespace optbench
