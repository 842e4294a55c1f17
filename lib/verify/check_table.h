// Every check, as one row. --checks, the terminal's columns and their legend, the "Checked" and
// "Not checked" lines, the next step after a failure and the choice of checks for a run all follow
// from this table.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/step/step.h"

namespace optbench::verify {

// The checks that were asked for, and their limits.
struct CheckSelection {
  std::set<std::string> names;
  double max_drift = 0;
  std::optional<double> max_loss_gap = std::nullopt;
};

// What is known of a run before its first step, as far as that decides which checks apply.
struct RunFacts {
  subject::Promises promises = {};
  std::vector<Storage> storages = {};  // of the trained tensors; a trace's may change at any step
  bool is_recorded = false;
  bool is_trained = false;  // its gradients come from a network, so it has a loss
  bool has_loss_gap_limit = false;
  bool has_exact_loss_scale = true;
  bool has_checkpoint = true;
  bool is_distributed = false;
  bool has_several_ranks = false;
  bool has_summation_bound = false;  // its ranks do not sum gradients in the reference's order
  bool is_low_memory = false;        // --low-memory leaves out the FP32 run
  bool asks_for_clipping = true;     // false if its limit on the norm is only optbench's default
};

// Only a trace's steps show whether it has restarts or replicas, so the checks of those apply.
inline RunFacts facts_of_trace() { return {.is_recorded = true, .has_several_ranks = true}; }

// How a check compares values. A result may be looser than its row, as `topology` under a bound is.
enum class CheckKind : uint8_t { bitwise, bound, tolerance };
std::string_view name_of(CheckKind kind);

// What a check's result speaks of.
enum class Question : uint8_t {
  update,     // whether each update is right
  precision,  // whether the formats are precise enough, over the whole run
  other,      // something else of each step, such as its norm or whether its copies agree
  progress,   // whether the run as a whole trained at all
};

struct CheckColumn {
  // What the cell shows of a check that is not bitwise.
  enum class Shows : uint8_t { verdict, excess, number, percentage };

  std::string_view head = {};  // empty if the check has no column, and --checks cannot name it
  size_t width = 0;
  std::string_view legend = {};  // what the column tells; up to 39 characters fit half a line
  Shows shows = Shows::verdict;  // `excess` is "ok", or else the error over its bound
};

// What to do after the check has failed, by what it looked at. Each text begins in lower case.
// Where one is empty, the check cannot fail there or the one before it serves.
struct CheckRemedy {
  std::string_view for_run = {};  // a case that optbench ran
  std::string_view for_trace = {};
  std::string_view for_checkpoint = {};
};

class CheckSet;
// Adds a check's observers to those of a run.
using MakeCheck = void(CheckSet& checks);

struct CheckSpec {
  std::string_view name;
  CheckColumn column = {};
  std::string_view meaning;  // what the "Checked" line calls it
  CheckRemedy remedy = {};
  CheckKind kind = CheckKind::bitwise;
  Question question = Question::other;
  MakeCheck* make = nullptr;
  // What the check needs and such a run lacks, worded to follow "it needs". Empty if it applies.
  const char* (*why_not)(const RunFacts& run) = nullptr;
  // A run to which the check does not apply has no such thing to get wrong, as one rank has no
  // replicas. Naming the check in --checks then leaves no question open.
  bool is_moot_elsewhere = false;
  // Whether the check runs even if --checks leaves it out.
  bool (*is_required)(const RunFacts& run) = nullptr;

  bool is_selectable() const { return !column.head.empty(); }
  // Whether its pass can give a case a verdict. A subject that never updates passes the others.
  bool sees_update() const {
    return question == Question::update || question == Question::precision;
  }
  std::string_view lacks(const RunFacts& run) const {
    return why_not == nullptr ? "" : why_not(run);
  }
  bool is_forced(const RunFacts& run) const { return is_required != nullptr && is_required(run); }
  bool runs(const CheckSelection& selection, const RunFacts& run) const {
    return (selection.names.contains(std::string(name)) || is_forced(run)) && lacks(run).empty();
  }
};

// In the order in which reports list them.
std::span<const CheckSpec> check_table();
// The names that --checks takes.
std::vector<std::string> check_names();

// A stored report may name a check that this version lacks. It gets a blank row, after all others.
const CheckSpec& check_named(std::string_view name);
size_t position_of(std::string_view name);

// The check that tells a right kernel from a wrong one, for a subject with these promises.
inline const char* kernel_check(const subject::Promises& promises) {
  return promises.reference_bits ? "reference" : "step";
}

}  // namespace optbench::verify
