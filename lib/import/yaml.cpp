#include "lib/import/yaml.h"

#include <fmt/format.h>
#include <yaml.h>

#include <map>
#include <new>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::importer {
namespace {

// Aliases of aliases can stand for far more than a file holds.
constexpr size_t kMostYamlBytes = size_t{128} << 20;
constexpr size_t kBytesOfANode = 128;

class YamlReader {
 public:
  YamlReader(std::string_view text, std::vector<std::string>& repeats) : repeats_(repeats) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const unsigned char*>(text.data()),
                                 text.size());
  }
  YamlReader(const YamlReader&) = delete;
  YamlReader& operator=(const YamlReader&) = delete;
  ~YamlReader() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }

  Json document() {
    next();
    if (next() == YAML_STREAM_END_EVENT) return {};
    next();
    Json root = node(0).value;
    next();
    if (next() != YAML_STREAM_END_EVENT) fail("a second document starts; a recipe is one");
    return root;
  }

 private:
  struct Sized {
    Json value;
    size_t bytes = 0;
    size_t depth = 0;
  };

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError(fmt::format("line {}: {}", event_.start_mark.line + 1, cause));
  }

  yaml_event_type_t next() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) != 0) return event_.type;
    if (parser_.error == YAML_READER_ERROR)
      throw InputError(fmt::format("byte {}: {}; save it as UTF-8 text", parser_.problem_offset + 1,
                                   parser_.problem));
    throw InputError(
        fmt::format("line {}: not YAML: {}", parser_.problem_mark.line + 1, parser_.problem));
  }

  static std::string text_of(const yaml_char_t* text) {
    return text == nullptr ? "" : reinterpret_cast<const char*>(text);
  }

  void spend(size_t bytes, size_t depth) {
    if (depth > kMaxJsonDepth) fail(fmt::format("nested more than {} deep", kMaxJsonDepth));
    spent_ += bytes;
    if (spent_ > kMostYamlBytes)
      fail(fmt::format("it expands to more than {}", with_byte_unit(kMostYamlBytes)));
  }

  // NOLINTBEGIN(misc-no-recursion): `spend` limits the depth
  Sized node(size_t depth) {
    const size_t before = spent_;
    spend(kBytesOfANode, depth);
    Sized result;
    std::string anchor;
    if (event_.type == YAML_ALIAS_EVENT) {
      const auto found = anchors_.find(text_of(event_.data.alias.anchor));
      if (found == anchors_.end()) fail("an alias names no earlier anchor");
      spend(found->second.bytes, depth + found->second.depth);
      return found->second;
    }
    if (event_.type == YAML_SCALAR_EVENT) {
      anchor = text_of(event_.data.scalar.anchor);
      spend(event_.data.scalar.length, depth);
      if (event_.data.scalar.length > 0) result.value = text_of(event_.data.scalar.value);
    } else if (event_.type == YAML_SEQUENCE_START_EVENT) {
      anchor = text_of(event_.data.sequence_start.anchor);
      result.value = Json::array();
      while (next() != YAML_SEQUENCE_END_EVENT) result.value.push_back(child(depth, result));
    } else {
      anchor = text_of(event_.data.mapping_start.anchor);
      read_mapping(depth, result);
    }
    result.bytes = spent_ - before;
    if (!anchor.empty()) {
      spend(result.bytes, depth);
      anchors_[anchor] = result;
    }
    return result;
  }

  Json child(size_t depth, Sized& parent) {
    Sized inner = node(depth + 1);
    parent.depth = std::max(parent.depth, inner.depth + 1);
    return std::move(inner.value);
  }

  void read_mapping(size_t depth, Sized& result) {
    Json& object = result.value = Json::object();
    while (next() != YAML_MAPPING_END_EVENT) {
      const Json key = child(depth, result);
      if (!key.is_string()) fail("a key must be a word");
      const auto& name = key.get_ref<const std::string&>();
      if (object.contains(name))
        repeats_.push_back(
            fmt::format("line {}: key {} appears twice", event_.start_mark.line + 1, quote(name)));
      next();
      object[name] = child(depth, result);
    }
    if (!object.contains("<<")) return;
    const Json bases =
        object["<<"].is_array() ? std::move(object["<<"]) : Json::array({std::move(object["<<"])});
    object.erase("<<");
    for (const Json& base : bases) {
      if (!base.is_object()) fail("<< must merge mappings");
      object.insert(base.begin(), base.end());
    }
  }
  // NOLINTEND(misc-no-recursion)

  std::vector<std::string>& repeats_;
  yaml_parser_t parser_{};
  yaml_event_t event_{};
  std::map<std::string, Sized> anchors_;
  size_t spent_ = 0;
};

}  // namespace

Json parse_yaml(std::string_view text, std::vector<std::string>& repeats) {
  return YamlReader(text, repeats).document();
}

}  // namespace optbench::importer
