#include "lib/import/shell/variables.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::importer::shell {
namespace {

constexpr char kUnknownStart = '\x01';
constexpr char kUnknownEnd = '\x02';
// In bytes handled, with this many for each word, variable or unknown.
constexpr size_t kMostWork = size_t{256} << 20;
constexpr size_t kWorkOfAnItem = 64;

size_t work_of(const Words& words) {
  size_t work = kWorkOfAnItem;
  for (const std::string& word : words) work += kWorkOfAnItem + word.size();
  return work;
}

// A text that is parsed again may have had a mark cut, and then gets the first unknown.
size_t unknown_number(std::string_view text, size_t start, size_t count) {
  const std::string_view rest = text.substr(start + 1, 12);
  const uint64_t number = parse_unsigned(rest.substr(0, rest.find(kUnknownEnd))).value_or(0);
  return number < count ? number : 0;
}

// Each flag with its values.
Words phrases_of(const std::optional<Words>& value) {
  Words phrases;
  for (const std::string& word : split_at_blanks(joined(value.value_or(Words{})))) {
    if (phrases.empty() || word.starts_with("--")) {
      phrases.push_back(word);
    } else {
      phrases.back() += " " + word;
    }
  }
  return phrases;
}

// Most branches add flags to a list, and leave its others certain.
Words merged(const std::optional<Words>& first, const std::optional<Words>& second,
             const std::string& unknown_mark) {
  const Words left = phrases_of(first);
  const Words right = phrases_of(second);
  const std::set<std::string> in_left(left.begin(), left.end());
  const std::set<std::string> in_right(right.begin(), right.end());
  Words words;
  const auto add = [&](const std::string& phrase, bool is_certain) {
    for (const std::string& word : split_at_blanks(phrase))
      words.push_back(is_certain || has_unknown(word) ? word : word + unknown_mark);
  };
  for (const std::string& phrase : left) add(phrase, in_right.contains(phrase));
  for (const std::string& phrase : right) {
    if (!in_left.contains(phrase)) add(phrase, false);
  }
  return {joined(words)};
}

}  // namespace

bool has_unknown(std::string_view text) {
  return text.find(kUnknownStart) != std::string_view::npos;
}

std::string without_unknowns(std::string_view text) {
  std::string rest;
  bool is_inside = false;
  for (const char letter : text) {
    if (!is_inside && letter != kUnknownStart) rest += letter;
    is_inside = letter == kUnknownStart || (is_inside && letter != kUnknownEnd);
  }
  return rest;
}

Words split_at_blanks(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\n";
  Words words;
  for (size_t at = text.find_first_not_of(kBlanks); at < text.size();) {
    const size_t end = text.find_first_of(kBlanks, at);
    words.emplace_back(text.substr(at, end - at));
    at = text.find_first_not_of(kBlanks, end);
  }
  return words;
}

std::string joined(const Words& words) { return fmt::format("{}", fmt::join(words, " ")); }

const Words* Variables::find(const std::string& name) {
  if (const std::optional<std::string> answer = answers_.for_variable(name))
    return &(answered_[name] = {*answer});
  const auto found = values_.find(name);
  return found == values_.end() ? nullptr : &found->second;
}

std::optional<Words> Variables::value_of(const std::string& name) {
  const auto found = values_.find(name);
  if (found == values_.end()) return std::nullopt;
  spend(work_of(found->second));
  return found->second;
}

void Variables::remember(const std::string& name) {
  if (!earlier_.empty() && !earlier_.back().contains(name)) earlier_.back()[name] = value_of(name);
}

void Variables::set(const std::string& name, std::optional<Words> elements) {
  remember(name);
  values_.erase(name);
  if (elements) append(name, *elements, true);
}

void Variables::append(const std::string& name, const Words& elements, bool as_array) {
  spend(work_of(elements));
  remember(name);
  Words& value = values_[name];
  for (const std::string& element : elements) {
    const bool names_it = name != kLaunch && name != "@" && element.find("--") == std::string::npos;
    for (size_t at = element.find(kUnknownStart); at < element.size();
         at = element.find(kUnknownStart, at + 1)) {
      std::string& variable = unknowns_.at(unknown_number(element, at, unknowns_.size())).variable;
      if (variable.empty() && names_it) variable = name;
    }
    if (as_array || value.empty()) value.emplace_back();
    (as_array ? value.back() : value.front()) += element;
  }
}

std::string Variables::mark(Unknown unknown) {
  spend(kWorkOfAnItem + unknown.cause.size() + unknown.variable.size());
  unknowns_.push_back(std::move(unknown));
  return fmt::format("{}{}{}", kUnknownStart, unknowns_.size() - 1, kUnknownEnd);
}

const Unknown& Variables::first_unknown_in(std::string_view text) const {
  return unknowns_.at(unknown_number(text, text.find(kUnknownStart), unknowns_.size()));
}

std::optional<Variables::Changes> Variables::changes_of(const std::function<bool()>& branch) {
  earlier_.emplace_back();
  const bool goes_on = branch();
  Changes changes = std::move(earlier_.back());
  earlier_.pop_back();
  for (auto& [name, value] : changes) {
    std::optional<Words> latest = value_of(name);
    values_.erase(name);
    if (value) values_[name] = std::move(*value);
    value = std::move(latest);
  }
  return goes_on ? std::optional(std::move(changes)) : std::nullopt;
}

void Variables::take_either(const std::function<bool()>& first, const std::function<bool()>& second,
                            const std::string& unknown_mark) {
  std::optional<Changes> left = changes_of(first);
  std::optional<Changes> right = changes_of(second);
  if (!left || !right) {
    for (const auto& [name, value] : left.value_or(right.value_or(Changes{}))) set(name, value);
    return;
  }
  for (const auto& entry : *left) right->try_emplace(entry.first, value_of(entry.first));
  for (const auto& [name, other] : *right) {
    const std::optional<Words>& one = left->try_emplace(name, value_of(name)).first->second;
    if (one == other || (name == kLaunch && (!one || !other))) {
      set(name, one ? one : other);
      continue;
    }
    constexpr size_t kWorkOfMerging = 16;
    spend(kWorkOfMerging * (work_of(one.value_or(Words{})) + work_of(other.value_or(Words{}))));
    // Each variable gets a copy of the unknown, since set() may make an unknown name its variable.
    set(name, merged(one, other, mark(first_unknown_in(unknown_mark))));
  }
}

void Variables::take_launch_only(const std::function<void()>& work) {
  const Changes changes = changes_of([&] {
                            work();
                            return true;
                          }).value();
  if (changes.contains(kLaunch)) set(kLaunch, changes.at(kLaunch));
}

void Variables::spend(size_t work) {
  spent_ += work;
  if (spent_ > kMostWork)
    throw InputError(fmt::format("it expands to more than {}", with_byte_unit(kMostWork)));
}

}  // namespace optbench::importer::shell
