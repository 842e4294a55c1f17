#include "lib/core/io/user_text.h"

#include <fmt/format.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>
#include <re2/re2.h>

#include "lib/core/errors.h"
#include "lib/core/io/file.h"
#include "lib/core/text.h"

namespace optbench {

std::string read_user_text(const std::filesystem::path& path, size_t max_bytes) {
  using ToUtf8 = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  std::string text = read_text(path, max_bytes);
  rapidjson::MemoryStream bytes(text.data(), text.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> input(bytes);
  rapidjson::StringBuffer output;
  bool is_valid = true;
  while (is_valid && input.Peek() != 0) {
    // UTF-8 is copied unchecked, so that a stray Latin-1 letter in a comment does no harm.
    if (input.GetType() == rapidjson::kUTF8) {
      output.Put(static_cast<char>(input.Take()));
    } else {
      is_valid = ToUtf8::Transcode(input, output);
    }
  }
  if (!is_valid || bytes.Tell() < text.size()) {
    throw InputError(
        fmt::format("{}: not UTF-8 or UTF-16 text; save it as UTF-8", printable(path.string())));
  }
  text.assign(output.GetString(), output.GetSize());
  static const RE2 line_end("\r\n?", RE2::Latin1);
  RE2::GlobalReplace(&text, line_end, "\n");
  return text;
}

}  // namespace optbench
