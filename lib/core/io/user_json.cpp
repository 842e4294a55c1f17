#include "lib/core/io/user_json.h"

#include <fmt/format.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>
#include <rapidjson/writer.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

// Writes what RapidJSON reads as strict JSON. A number keeps its digits, so that nlohmann converts
// it just as it would in one of optbench's own files.
// NOLINTBEGIN(readability-identifier-naming): RapidJSON calls these by name
class StrictJsonWriter : public rapidjson::Writer<rapidjson::StringBuffer> {
 public:
  using Writer::Writer;

  bool RawNumber(const char* digits, rapidjson::SizeType length, bool /*copy*/) {
    const std::string_view number(digits, length);
    if (number == "NaN") return String("nan");
    if (number == "Infinity") return String("inf");
    if (number == "-Infinity") return String("-inf");
    return RawValue(digits, length, rapidjson::kNumberType);
  }

  // The reader recurses, so it must be stopped before deep nesting overflows the stack.
  bool StartObject() { return has_room() && Writer::StartObject(); }
  bool StartArray() { return has_room() && Writer::StartArray(); }

 private:
  bool has_room() const { return level_stack_.GetSize() / sizeof(Level) < kMaxJsonDepth; }
};
// NOLINTEND(readability-identifier-naming)

std::string syntax_error(const rapidjson::ParseResult& result, std::string_view rest) {
  if (result.Code() == rapidjson::kParseErrorTermination)
    return fmt::format("nested more than {} deep", kMaxJsonDepth);
  if (result.Code() == rapidjson::kParseErrorStringInvalidEncoding)
    return "not UTF-8 text; save it as UTF-8";
  if (rest.starts_with('#')) return "a comment in JSON starts with //, not with #";
  if (!result.IsError()) return "a zero byte";
  std::string cause = rapidjson::GetParseError_En(result.Code());
  if (rest.empty()) return cause;
  return fmt::format("{} Reading stopped at {}", cause,
                     quote(rest.substr(0, std::min<size_t>(rest.find('\n'), 40))));
}

}  // namespace

Json parse_user_json(std::string_view text, std::string_view origin) {
  constexpr unsigned kFlags = rapidjson::kParseCommentsFlag | rapidjson::kParseTrailingCommasFlag |
                              rapidjson::kParseNanAndInfFlag |
                              rapidjson::kParseNumbersAsStringsFlag |
                              rapidjson::kParseValidateEncodingFlag;
  rapidjson::MemoryStream input(text.data(), text.size());
  rapidjson::StringBuffer strict;
  StrictJsonWriter writer(strict);
  const rapidjson::ParseResult result = rapidjson::Reader().Parse<kFlags>(input, writer);
  if (result.IsError() || input.Tell() < text.size()) {
    const std::string_view before = text.substr(0, input.Tell());
    throw InputError(fmt::format("{}: line {}: {}", origin,
                                 1 + std::count(before.begin(), before.end(), '\n'),
                                 syntax_error(result, text.substr(before.size()))));
  }
  return parse_json({strict.GetString(), strict.GetSize()}, origin);
}

Json read_json_object(const std::filesystem::path& path, size_t max_bytes) {
  const std::string origin = printable(path.string());
  return require_object(parse_user_json(read_user_text(path, max_bytes), origin), origin);
}

}  // namespace optbench
