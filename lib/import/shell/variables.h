// What is known of a script's variables. A value that only running it could tell is a *doubt*: a
// mark within the text, so that it passes through joining and splitting like any other word.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/import/answers.h"

namespace optbench::suite::shell {

using Words = std::vector<std::string>;

// The training's command is kept as a variable that no script can name, so that branches merge it.
inline constexpr const char* kLaunch = "the launch";

struct Doubt {
  std::string cause;     // as "$LR is not set"
  std::string variable;  // the one to set in order to settle it, if any is
};

bool is_doubtful(std::string_view text);
std::string without_doubts(std::string_view text);
Words split_at_blanks(std::string_view text);
std::string joined(const Words& words);

class Variables {
 public:
  explicit Variables(Answers& answers) : answers_(answers) {}

  // Null if it is not set. An answer wins over what the script assigns.
  const Words* find(const std::string& name);
  // What the script last gave it.
  std::optional<Words> value_of(const std::string& name);
  // A doubt in it that names no variable then names this one.
  void set(const std::string& name, std::optional<Words> elements);
  void append(const std::string& name, const Words& elements, bool as_array);
  const std::map<std::string, Words>& all() const { return values_; }

  std::string mark(Doubt doubt);
  // The first in a text that has one.
  const Doubt& doubt_in(std::string_view text) const;

  // Runs each from the present values, and keeps what they agree on. The rest gets the marks in
  // `doubt`. One that gives false has left the script, and does not count.
  void take_either(const std::function<bool()>& first, const std::function<bool()>& second,
                   const std::string& doubt);

  // As a subshell: it changes no other variable.
  void take_launch_only(const std::function<void()>& work);

  // Throws InputError once a script has cost more than any real one does.
  void spend(size_t work);

 private:
  using Changes = std::map<std::string, std::optional<Words>>;

  void remember(const std::string& name);
  std::optional<Changes> changes_of(const std::function<bool()>& branch);

  Answers& answers_;
  std::map<std::string, Words> values_;
  std::map<std::string, Words> answered_;
  std::vector<Changes> earlier_;  // for each open branch, what it overwrote
  std::vector<Doubt> doubts_;
  size_t spent_ = 0;
};

}  // namespace optbench::suite::shell
