#include "lib/import/shell/expansion.h"

#include <fmt/format.h>

#include <cctype>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/import/shell/arithmetic.h"
#include "lib/import/shell/syntax.h"
#include "lib/import/shell/tokens.h"

namespace optbench::importer::shell {

class Expander::Fields {
 public:
  Fields(bool splits, Variables& variables) : splits_(splits), variables_(variables) {}

  void add(std::string_view text) {
    variables_.spend(text.size() + (is_open_ ? 1 : sizeof(std::string)));
    if (!std::exchange(is_open_, true)) words.emplace_back();
    words.back() += text;
  }

  void add_values(const Words& values, bool is_quoted) {
    for (const std::string& value : values) {
      if (&value != values.data()) end_word();
      if (is_quoted || !splits_) {
        add(value);
        continue;
      }
      for (const char& letter : value)
        std::isspace(static_cast<unsigned char>(letter)) != 0 ? end_word() : add({&letter, 1});
    }
  }

  Words words;

 private:
  void end_word() {
    if (splits_) {
      variables_.spend(1);
      is_open_ = false;
    } else {
      add(" ");
    }
  }

  bool splits_;
  bool is_open_ = false;
  Variables& variables_;
};

// NOLINTBEGIN(misc-no-recursion): each cycle goes through `expand`, which limits the depth
Words Expander::words(std::string_view raw) {
  Fields fields(true, variables_);
  expand(raw, false, fields);
  return std::move(fields.words);
}

std::string Expander::text(std::string_view raw) {
  Fields fields(false, variables_);
  expand(raw, false, fields);
  return joined(fields.words);
}

std::string Expander::document(std::string_view raw) {
  Fields fields(false, variables_);
  expand(raw, true, fields);
  return joined(fields.words);
}

std::string Expander::text_or_nothing(std::string_view raw) {
  unset_is_empty_ = true;
  std::string result = text(raw);
  unset_is_empty_ = false;
  return result;
}

std::string Expander::arithmetic(std::string_view raw) {
  std::string unknown_operand;
  const auto number_of = [&](const std::string& name) -> std::optional<int64_t> {
    const std::string value = joined(parameter(name));
    if (has_unknown(value)) unknown_operand = value;
    return evaluate(value, [](const std::string&) { return std::nullopt; });
  };
  const std::string expression = text(raw);
  if (has_unknown(expression)) return variables_.mark(variables_.first_unknown_in(expression));
  if (const std::optional<int64_t> value = evaluate(expression, number_of))
    return std::to_string(*value);
  return variables_.mark(has_unknown(unknown_operand)
                             ? variables_.first_unknown_in(unknown_operand)
                             : Unknown{quote(raw) + " cannot be worked out", ""});
}

void Expander::expand(std::string_view raw, bool is_quoted, Fields& fields) {
  if (++depth_ > kMaxNesting)
    throw InputError(fmt::format("nested more than {} deep", kMaxNesting));
  variables_.spend(raw.size());
  for (size_t at = 0; at < raw.size();) {
    const char letter = raw[at];
    if (letter == '$') {
      at = expand_dollar(raw, at, is_quoted, fields);
      continue;
    }
    const bool is_special =
        letter == '\\' || letter == '`' || (!is_quoted && (letter == '\'' || letter == '"'));
    const std::string_view part = raw.substr(at, is_special ? end_of_part(raw, at) - at : 1);
    at += part.size();
    if (part.size() == 1) {
      fields.add(part);
    } else if (letter == '\\') {
      if (part[1] != '\n') fields.add(part.substr(1));
    } else if (const std::string_view inside = part.substr(1, part.size() - 2); letter == '`') {
      fields.add_values({output_of(inside)}, is_quoted);
    } else if (letter == '\'' || inside.empty()) {
      fields.add(inside);
    } else {
      expand(inside, true, fields);
    }
  }
  --depth_;
}

size_t Expander::expand_dollar(std::string_view raw, size_t at, bool is_quoted, Fields& fields) {
  const std::string_view rest = raw.substr(at + 1);
  if (rest.starts_with('{') || rest.starts_with('(')) {
    const size_t end = end_of_part(raw, at);
    const std::string_view inside = raw.substr(at + 2, end - at - 3);
    if (rest[0] == '{') {
      fields.add_values(parameter(inside), is_quoted);
    } else {
      const bool is_sum = inside.starts_with('(') && inside.ends_with(')');
      fields.add_values({is_sum ? arithmetic(inside) : output_of(inside)}, is_quoted);
    }
    return end;
  }
  const bool is_special = rest.find_first_of("0123456789@*#?$!") == 0;
  const size_t length = is_special ? 1 : name_length(rest);
  if (length > 0) {
    fields.add_values(parameter(rest.substr(0, length)), is_quoted);
  } else if (is_quoted || !rest.starts_with('\'')) {
    fields.add("$");
  }
  return at + 1 + length;
}

Words Expander::arguments() {
  Words all;
  if (const Words* set = variables_.find("@")) {
    all = *set;
  } else {
    while (const Words* next = variables_.find(std::to_string(all.size() + 1)))
      all.push_back(joined(*next));
    if (all.empty()) assumed_unset.insert("1");
  }
  variables_.spend(joined(all).size() + all.size() * sizeof(std::string));
  return all;
}

std::optional<Words> Expander::elements(const std::string& name, std::string_view index) {
  if (name == "@" || name == "*") return arguments();
  if (name == "#") return Words{std::to_string(arguments().size())};
  // Until a call or a shift sets them, the script's own arguments may be answered one by one.
  if (const std::optional<uint64_t> place = parse_unsigned(name);
      place && variables_.find("@") != nullptr) {
    const Words all = arguments();
    return *place - 1 < all.size() ? std::optional(Words{all[*place - 1]}) : std::nullopt;
  }
  const bool is_whole = index == "@" || index == "*";
  const std::string key = is_whole ? "" : text(index);
  if (has_unknown(key)) return Words{key};
  if (const Words* entry =
          key.empty() ? nullptr : variables_.find(fmt::format("{}[{}]", name, key)))
    return *entry;
  const Words* value = variables_.find(name);
  if (value == nullptr) return std::nullopt;
  variables_.spend(is_whole ? value->size() : 1);
  if (is_whole || value->empty()) return *value;
  const std::optional<uint64_t> position = parse_unsigned(key.empty() ? "0" : arithmetic(key));
  if (position && *position < value->size()) return Words{(*value)[*position]};
  return Words{variables_.mark({fmt::format("{} has no known element {}", name, quote(key)), ""})};
}

Words Expander::parameter(std::string_view inside) {
  const size_t length = inside.find_first_of("@*#?$!") == 0 ? 1 : name_length(inside);
  const std::string name(inside.substr(0, length));
  std::string_view modifier = inside.substr(length);
  std::string_view index;
  if (const size_t end = modifier.find(']'); modifier.starts_with('[') && end < modifier.size()) {
    index = modifier.substr(1, end - 1);
    modifier.remove_prefix(end + 1);
  }
  // Such as a length or a slice.
  const size_t symbol = modifier.starts_with(':') ? 1 : 0;
  const bool is_known =
      modifier.empty() || modifier == ",," || modifier.find_first_of("-=+?", symbol) == symbol;
  if (!is_known || name.empty())
    return {variables_.mark({quote(fmt::format("${{{}}}", inside)) + " cannot be worked out", ""})};
  return modified(name, elements(name, index), modifier);
}

Words Expander::modified(const std::string& name, std::optional<Words> value,
                         std::string_view modifier) {
  const bool empty_counts = modifier.starts_with(':');
  if (empty_counts) modifier.remove_prefix(1);
  const char symbol = modifier.empty() ? '?' : modifier[0];
  const std::string whole = joined(value.value_or(Words{}));
  variables_.spend(whole.size());
  if (!value && (symbol == '?' || symbol == ',') && !unset_is_empty_)
    return {variables_.mark({fmt::format("${} is not set", name), name})};
  if (!value) assumed_unset.insert(name);
  if (symbol == '?') return value.value_or(Words{});
  if (symbol == ',') return {lowercase(whole)};
  const bool is_set = value && !(empty_counts && whole.empty());
  if (symbol == '+') {
    if (!is_set) return {};
    const std::string unknown_mark =
        has_unknown(whole) ? variables_.mark(variables_.first_unknown_in(whole)) : "";
    Words words = split_at_blanks(text(modifier.substr(1)));
    for (std::string& word : words) word += unknown_mark;
    return {joined(words)};
  }
  if (is_set) return *value;
  Words fallback{text(modifier.substr(1))};
  if (symbol == '=') variables_.set(name, fallback);
  return fallback;
}

std::string Expander::output_of(std::string_view command) {
  command = trimmed(command);
  if (command.starts_with("expr ")) return arithmetic(command.substr(5));
  if (command.starts_with("echo ") && command.find_first_of("|;<>") == std::string_view::npos)
    return text(command.substr(5));
  const size_t first_line = command.find('\n');
  if (command.starts_with("cat <<") && command.find('|') > first_line &&
      first_line < command.rfind('\n'))
    return document(command.substr(first_line, command.rfind('\n') - first_line));
  // `# so` puts a comment within a long command.
  if (command.starts_with('#')) return "";
  return variables_.mark({fmt::format("{} is not run", quote(command.substr(0, 60))), ""});
}
// NOLINTEND(misc-no-recursion)

}  // namespace optbench::importer::shell
