#include "lib/core/json.h"

#include <fmt/format.h>

#include <set>
#include <vector>

#include "lib/core/errors.h"
#include "lib/core/file.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxFileBytes = size_t{64} << 20;

// A first reading that builds nothing. The library's own parser keeps the last of two equal keys,
// and its callback form takes quadratic time on a large object.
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
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::detail::exception& error) override {
    const std::string_view message = error.what();
    fail(printable(message.substr(message.find("] ") + 2, 300)));
  }

 private:
  bool enter() {
    if (keys_.size() == kMaxDepth) fail(fmt::format("nested more than {} deep", kMaxDepth));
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

}  // namespace

void screen_json(std::string_view text, std::string_view origin) {
  // The parser would take a zero byte for the end, and ignore the rest.
  if (text.find('\0') != std::string_view::npos) {
    throw InputError(
        fmt::format("{}: not UTF-8 text (it has zero bytes); save it as UTF-8", origin));
  }
  Screening screening(origin);
  Json::sax_parse(text, &screening, Json::input_format_t::json, true, true);
}

Json parse_json(std::string_view text, std::string_view origin) {
  screen_json(text, origin);
  return Json::parse(text, nullptr, true, true);
}

Json parse_json_object(std::string_view text, std::string_view origin) {
  Json value = parse_json(text, origin);
  if (!value.is_object()) {
    throw InputError(fmt::format("{}: expected a JSON object, not {}", origin, excerpt(value)));
  }
  return value;
}

Json read_json_object(const std::filesystem::path& path) {
  return parse_json_object(read_text(path, kMaxFileBytes), printable(path.string()));
}

std::string excerpt(const Json& value) {
  constexpr size_t kLength = 80;
  const std::string text = to_json_text(value);
  return printable(text.substr(0, kLength)) + (text.size() > kLength ? "..." : "");
}

}  // namespace optbench
