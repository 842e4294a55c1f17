// What one command does to the variables.
#include <fmt/format.h>

#include <algorithm>

#include "lib/core/io/user_text.h"
#include "lib/core/text.h"
#include "lib/import/shell/interpreter.h"
#include "lib/import/shell/tokens.h"

namespace optbench::importer::shell {
namespace {

// Where the = of NAME=, NAME+= or NAME[KEY]= is; 0 in another word.
size_t equals_sign_of(const std::string& raw) {
  size_t end = name_length(raw);
  if (end == 0) return 0;
  if (raw[end] == '[') end = std::min(raw.find(']'), raw.size() - 1) + 1;
  if (raw[end] == '+') ++end;
  return raw[end] == '=' ? end : 0;
}

}  // namespace

Words Interpreter::words_of(std::span<const std::string> raw) {
  Words words;
  for (const std::string& word : raw) {
    for (std::string& part : expander_.words(word)) words.push_back(std::move(part));
  }
  return words;
}

void Interpreter::assign(const std::string& raw) {
  const size_t equals = equals_sign_of(raw);
  if (equals == 0) return;
  const bool appends = raw[equals - 1] == '+';
  const std::string value = raw.substr(equals + 1);
  const bool is_array = value.starts_with('(');
  const Words elements =
      is_array ? words_of(split(value.substr(1), kElementMark)) : Words{expander_.text(value)};
  std::string name = raw.substr(0, name_length(raw));
  if (raw[name.size()] == '[') {
    const std::string key =
        expander_.text(raw.substr(name.size() + 1, raw.find(']') - name.size() - 1));
    const std::optional<uint64_t> place = parse_unsigned(key);
    if (std::optional<Words> array = variables_.value_of(name);
        array && place && *place <= array->size()) {
      if (*place == array->size()) array->emplace_back();
      (*array)[*place] = (appends ? (*array)[*place] : "") + joined(elements);
      return variables_.set(name, array);
    }
    name += fmt::format("[{}]", key);
  }
  if (!appends) variables_.set(name, std::nullopt);
  variables_.append(name, elements, is_array);
}

void Interpreter::keep_for(Scope& scope, const std::string& name) {
  if (!scope.contains(name)) scope[name] = variables_.value_of(name);
}

void Interpreter::restore(const Scope& scope) {
  for (const auto& [name, value] : scope) variables_.set(name, value);
}

void Interpreter::declare(const Node& node, std::span<const std::string> raw) {
  bool is_local = raw[0] != "export" && raw[0] != "readonly" && !calls_.empty();
  bool changes_values = false;
  for (const std::string& word : raw.subspan(1)) {
    if (word.starts_with('-')) {
      is_local = is_local && word.find('g') == std::string::npos;
      changes_values = changes_values || word.find_first_of("ilnu") != std::string::npos;
      continue;
    }
    const std::string name = word.substr(0, name_length(word));
    if (is_local) keep_for(calls_.back(), name);
    if (is_local && name == word) variables_.set(name, std::nullopt);
    changes_values ? forget(node, name) : assign(word);
  }
}

void Interpreter::forget(const Node& node, std::string_view names) {
  for (; !names.empty(); names.remove_prefix(std::max<size_t>(name_length(names), 1))) {
    const std::string name(names.substr(0, name_length(names)));
    if (!name.empty() && !parse_unsigned(name))
      variables_.set(name, Words{unknown(node).unknown_mark});
  }
}

Truth Interpreter::run_command(const Node& node) {
  const auto start = std::ranges::find_if(
      node.words, [](const std::string& word) { return equals_sign_of(word) == 0; });
  const std::span<const std::string> raw(start, node.words.end());
  if (raw.empty()) {
    for (const std::string& word : node.words) assign(word);
    return {};
  }
  static const std::set<std::string> declarations{"declare", "export", "local", "readonly",
                                                  "typeset"};
  if (declarations.contains(raw[0])) {
    declare(node, raw);
    return {};
  }
  if (raw[0] == "test") return test(raw.subspan(1), node.line, expander_, variables_);
  if ((raw[0] == "[" || raw[0] == "[[") && raw.size() > 1)
    return test(raw.subspan(1, raw.size() - 2), node.line, expander_, variables_);
  if (raw[0].starts_with("((")) return run_arithmetic(node, raw[0]);
  Words words = words_of(raw);
  if (node.document > 0 && node.document <= script_->documents.size())
    words.push_back(expander_.document(script_->documents[node.document - 1]));
  // Assignments in front hold for this command alone, and not for its own words.
  Scope scope;
  for (auto word = node.words.begin(); word != start; ++word) {
    keep_for(scope, word->substr(0, name_length(*word)));
    assign(*word);
  }
  Truth truth = words.empty() ? Truth{} : run_words(node, words);
  restore(scope);
  return truth;
}

Truth Interpreter::run_arithmetic(const Node& node, const std::string& raw) {
  const bool counts = raw.find("++") != std::string::npos || raw.find("--") != std::string::npos;
  if (const std::string value = expander_.arithmetic(raw); !counts && !has_unknown(value))
    return {value != "0"};
  const size_t equals = raw.find('=');
  const bool assigns = equals != std::string::npos && raw[equals + 1] != '=' &&
                       std::string_view("<>!").find(raw[equals - 1]) == std::string_view::npos;
  if (counts || assigns) forget(node, raw.substr(0, equals));
  return unknown(node);
}

Truth Interpreter::run_words(const Node& node, const Words& words) {
  const std::string& name = words[0];
  const Words rest(words.begin() + 1, words.end());
  if (name == "true" || name == "false" || name == ":") return {name != "false"};
  if (functions_.contains(name)) {
    call(functions_.at(name), rest);
  } else if (!run_builtin(node, name, rest)) {
    start_program(node, words);
  }
  // As in: cd work && torchrun.
  static const std::set<std::string> succeeding{".",     "cd",     "conda", "echo",
                                                "mkdir", "module", "set",   "source"};
  return succeeding.contains(name) ? Truth{} : unknown(node);
}

bool Interpreter::run_builtin(const Node& node, const std::string& name, const Words& rest) {
  static const std::map<std::string, Leaving> leavers{
      {"break", Leaving::loop}, {"continue", Leaving::turn}, {"return", Leaving::function}};
  const std::string first = rest.empty() ? "" : rest[0];
  if (leavers.contains(name)) {
    leaving_ = leavers.at(name);
  } else if (name == "exit") {
    // A certain exit before any launch guards against a missing argument, which is asked for later.
    if (open_branches_ > 0 || launches_ > 0) leaving_ = Leaving::script;
  } else if (name == "eval") {
    run_text(joined(rest));
  } else if (name == "unset") {
    for (const std::string& variable : rest) variables_.set(variable, std::nullopt);
  } else if (name == "read" && node.document > 0 && rest.size() > 1) {
    variables_.set(rest[rest.size() - 2], Words{rest.back()});
  } else if (name == "read" || name == "mapfile" || name == "getopts") {
    forget(node, without_unknowns(joined(rest)) + " OPTARG");
  } else if (name == "let") {
    forget(node, without_unknowns(first.substr(0, first.find('='))));
  } else if (name == "printf" && first == "-v" && rest.size() > 1) {
    forget(node, without_unknowns(rest[1]));
  } else if (name == "shift") {
    Words values = expander_.words("\"$@\"");
    values.erase(values.begin(),
                 values.begin() + static_cast<ptrdiff_t>(std::min<uint64_t>(
                                      parse_unsigned(first).value_or(1), values.size())));
    variables_.set("@", values);
  } else if (name == "set" && first == "--") {
    variables_.set("@", Words(rest.begin() + 1, rest.end()));
  } else if (name == "source" || name == ".") {
    source(node, first);
  } else {
    return name == "echo" || name == "printf";
  }
  return true;
}

void Interpreter::call(Function function, const Words& values) {
  keep_for(calls_.emplace_back(), "@");
  variables_.set("@", values);
  run_in(function);
  restore(calls_.back());
  calls_.pop_back();
}

// The front of its path is often worked out at run time, and is then taken to be the folder.
void Interpreter::source(const Node& node, const std::string& word) {
  const std::filesystem::path known = without_unknowns(word);
  std::vector<std::filesystem::path> places{known.relative_path(), known.filename()};
  if (!has_unknown(word)) places.resize(known.is_absolute() ? 0 : 1);
  for (const std::filesystem::path& inner : places) {
    std::error_code ignored;
    if (!is_regular_file(folder_ / inner, ignored)) continue;
    const std::string text = read_user_text(sourced.emplace_back(folder_ / inner));
    notes.insert(fmt::format("it sources {}, which is read too", quote(sourced.back().string())));
    require_plain_script(text);
    return run_text(text);
  }
  notes.insert(
      fmt::format("line {} sources {}, which is not read", node.line, quote(known.string())));
}

}  // namespace optbench::importer::shell
