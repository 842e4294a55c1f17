// What shared code knows of an update rule: its settings and its state, and none of its arithmetic.
// Each spec is read from tools/python/optbench/rules/NAME.json.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lib/core/hyperparameters.h"
#include "lib/core/shape.h"
#include "lib/core/slot.h"

namespace optbench {

// A setting of one rule. Every rule also has lr, weight_decay and maximize, which are not fields.
struct FieldSpec {
  enum class Range : uint8_t { flag, fraction, non_negative, real, count, choice };
  static constexpr int kMostCount = 1 << 24;

  std::string name;
  std::string key;              // in a PyTorch parameter group
  std::optional<size_t> index;  // where that key holds a list, as "betas" does
  Range range = Range::flag;
  std::vector<std::string> choices;  // the words of a choice, whose value is a position here
  double fallback = 0;
  // By framework, where its default is another. "subject" is any optimizer in Python.
  std::map<std::string, double> defaults_in = {};
  bool is_required = false;  // in a trace or a checkpoint
  // A flag may be set only if the field `needs` is not 0 and the field `excludes` is.
  std::string needs;
  std::string excludes;
  // Of several groups' values, the "largest" or the "smallest" is the hardest on a narrow format.
  std::string hardest;

  // The axis that sets the field, and that axis's other names, column label and help.
  std::string axis;
  std::vector<std::string> aliases;
  std::string label;
  std::string help;

  // A member of Hyperparameters, or else an index into its `others`.
  std::variant<double Hyperparameters::*, bool Hyperparameters::*, size_t> place;

  // A flag's value is 0 or 1.
  double of(const Hyperparameters& values) const;
  void set(Hyperparameters& values, double value) const;
  // Whether it can take any value between two others, so that a diagnosis may fit it.
  bool is_continuous() const {
    return range == Range::fraction || range == Range::non_negative || range == Range::real;
  }
  // Of one of the choices. Throws InputError.
  double position_of(const std::string& word) const;
  // As an axis spells the value.
  std::string text_of(double value) const;
};

// A moment: an array of state that the rule keeps beside the weight.
struct SlotSpec {
  // One value for each weight, for each row, or for each column.
  enum class Span : uint8_t { weight, rows, columns };

  Slot slot{};
  // 1 if it scales with the gradient, and 2 if with its square. That chooses between the formats
  // exp_avg_dtype and exp_avg_sq_dtype.
  int order = 1;
  std::string beta;     // the field that is its decay rate; empty unless it is a moving average
  std::string kept_if;  // a field without which it is not kept; empty if it always is
  Span span = Span::weight;
  bool in_vectors = true;    // whether a tensor of fewer than two dimensions keeps it too
  bool only_fp32 = false;    // it is too short for a narrow format to pay, and has no random stream
  bool is_debiased = false;  // it is kept divided by its bias correction, 1 - beta^t

  // As PyTorch keeps it: the weight's shape, with 1 for the dimension that is averaged over.
  Shape shape_for(Shape weight) const;
  // Which of its values goes with an element of the weight.
  int64_t index_for(const Shape& weight, int64_t element) const;
};

// What the update of one weight depends on: that element alone, sums over its tensor, or the whole
// of its matrix.
enum class Reach : uint8_t { element, tensor, matrix };

struct RuleSpec {
  std::string name;
  std::string title;                   // as a sentence names it
  std::vector<std::string> spellings;  // other names that --optimizer takes
  Reach reach = Reach::element;
  // Whether the decay shrinks the weight and does not join the gradient; or the field that says.
  std::variant<bool, std::string> decoupled_decay;
  bool uses_count = false;   // the update depends on the step count, so that is part of the state
  bool steps_by_lr = false;  // an update is about lr in size, whatever the size of the gradient
  std::vector<FieldSpec> fields;
  // A moment's position among those that have a random stream numbers it, so the order is part of
  // each digest.
  std::vector<SlotSpec> slots;

  // Null if the rule has none of that name.
  const FieldSpec* field(std::string_view field_name) const;
  // 0 for a field that the rule lacks.
  double value_of(std::string_view field_name, const Hyperparameters& values) const;
  bool is_decoupled(const Hyperparameters& values) const;
  bool keeps(const SlotSpec& moment, const Hyperparameters& values) const;
  // The rule's moving average of that order; null if it has none.
  const SlotSpec* average(int order) const;
  // Throws std::out_of_range for a slot that is not one of the rule's moments.
  size_t position_of(Slot moment) const;
};

#define OPTBENCH_ALGORITHM(name) Algorithm::name,
inline constexpr std::array kAlgorithms{OPTBENCH_RULES(OPTBENCH_ALGORITHM)};
// The library runs these. The others are judged in traces and in subjects.
inline constexpr std::array kAlgorithmsWithKernels{OPTBENCH_RULES_WITH_KERNELS(OPTBENCH_ALGORITHM)};
#undef OPTBENCH_ALGORITHM

bool has_kernel(Algorithm algorithm);

const RuleSpec& rule_of(Algorithm algorithm);
inline const RuleSpec& rule_of(const Hyperparameters& values) { return rule_of(values.algorithm); }

inline const std::string& name_of(Algorithm algorithm) { return rule_of(algorithm).name; }
// Throws InputError, with the choices.
Algorithm algorithm_named(const std::string& name);

// The rule's own defaults, where a plain Hyperparameters has Adam's and SGD's.
Hyperparameters defaults_of(Algorithm algorithm);

// Whether both are of one rule, and keep the same moments.
bool keep_the_same_state(const Hyperparameters& a, const Hyperparameters& b);

}  // namespace optbench
