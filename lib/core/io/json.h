// JSON as people write it: comments are allowed, and a repeated key is an error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/core/io/user_text.h"

namespace optbench {

using Json = nlohmann::json;

inline constexpr size_t kMaxJsonDepth = 64;

// Without its trailing commas and # comments, and with Python's NaN and Infinity as strings. Every
// line keeps its number.
std::string relaxed_json(std::string_view text);

// Each throws InputError, starting with `origin`, unless the text holds one JSON value.
void screen_json(std::string_view text, std::string_view origin);
Json parse_json(std::string_view text, std::string_view origin);
Json parse_json_object(std::string_view text, std::string_view origin);
// From a file that a person may have saved: relaxed, and in any encoding that user_text.h takes.
Json read_json_object(const std::filesystem::path& path, size_t max_bytes = kMaxSettingsBytes);

// With its own keys in lower case. Throws InputError if two are then the same.
Json with_lowercase_keys(const Json& object);

// A string without its quotes; anything else as JSON.
std::string scalar_text(const Json& value);

// Each also takes its value as a string, and throws InputError, naming the key, for anything else.
// A key that is null or missing has the fallback, if there is one.
double number_at(const Json& object, const std::string& key, std::optional<double> fallback = {});
bool flag_at(const Json& object, const std::string& key, std::optional<bool> fallback = {});
std::vector<double> numbers_at(const Json& object, const std::string& key);

// The library's message, without its own name for the error.
std::string cause_of(const Json::exception& error);

// A value as it was written, cut short, for a message.
std::string excerpt(const Json& value);

// Invalid UTF-8 in a name becomes U+FFFD instead of an exception.
template <class AnyJson>
std::string to_json_text(const AnyJson& value, int indent = -1) {
  return value.dump(indent, ' ', false, AnyJson::error_handler_t::replace);
}

}  // namespace optbench
