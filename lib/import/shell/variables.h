// What is known of a script's variables. A value that only running the script could tell is an
// *unknown*. A *mark* of control characters stands for it within the text, so that it passes
// through joining and splitting like any other word.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/import/answers.h"

namespace optbench::importer::shell {

using Words = std::vector<std::string>;

// The command that starts training is kept as a variable that no script can name, so that the two
// sides of an undecided test merge it as they merge any variable.
inline constexpr const char* kLaunch = "the launch";

struct Unknown {
  std::string cause;     // as "$LR is not set"
  std::string variable;  // the variable that --set could give to settle it, if there is one
};

bool has_unknown(std::string_view text);
std::string without_unknowns(std::string_view text);
Words split_at_blanks(std::string_view text);
std::string joined(const Words& words);

class Variables {
 public:
  explicit Variables(Answers& answers) : answers_(answers) {}

  // The variable's elements, or null if it is not set. A value from --set wins over the script's.
  const Words* find(const std::string& name);
  // What the script last assigned to the variable, whatever --set says.
  std::optional<Words> value_of(const std::string& name);
  // An unknown among the elements that names no variable yet comes to name this one.
  void set(const std::string& name, std::optional<Words> elements);
  void append(const std::string& name, const Words& elements, bool as_array);
  const std::map<std::string, Words>& all() const { return values_; }

  // Records an unknown, and returns the mark that stands for it.
  std::string mark(Unknown unknown);
  // The text must have a mark.
  const Unknown& first_unknown_in(std::string_view text) const;

  // Runs both sides of an undecided test from the present values, and keeps what they agree on.
  // Other values get `unknown_mark`. A side that returns false has exited, and does not count.
  void take_either(const std::function<bool()>& first, const std::function<bool()>& second,
                   const std::string& unknown_mark);

  // Runs `work` as a subshell would, keeping its changes to the launch and to no other variable.
  void take_launch_only(const std::function<void()>& work);

  // Adds to the work done, in bytes. Throws InputError past a limit that no real script reaches.
  void spend(size_t work);

 private:
  using Changes = std::map<std::string, std::optional<Words>>;

  void remember(const std::string& name);
  std::optional<Changes> changes_of(const std::function<bool()>& branch);

  Answers& answers_;
  std::map<std::string, Words> values_;
  std::map<std::string, Words> answered_;
  std::vector<Changes> earlier_;  // for each open branch, what it overwrote
  std::vector<Unknown> unknowns_;
  size_t spent_ = 0;
};

}  // namespace optbench::importer::shell
