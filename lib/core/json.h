// JSON as people write it: comments are allowed, and a repeated key is an error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace optbench {

using Json = nlohmann::json;

// Each throws InputError, starting with `origin`, unless the text holds one JSON value.
void screen_json(std::string_view text, std::string_view origin);
Json parse_json(std::string_view text, std::string_view origin);
Json parse_json_object(std::string_view text, std::string_view origin);
Json read_json_object(const std::filesystem::path& path);

// A value as it was written, cut short, for a message.
std::string excerpt(const Json& value);

// Invalid UTF-8 in a name becomes U+FFFD instead of an exception.
template <class AnyJson>
std::string to_json_text(const AnyJson& value, int indent = -1) {
  return value.dump(indent, ' ', false, AnyJson::error_handler_t::replace);
}

}  // namespace optbench
