#include "lib/verify/matrix/departures.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "lib/core/text.h"

namespace optbench::verify {
namespace {

using Departures = std::vector<Departure>;
using Source = MuonInput::Source;

constexpr int kMostIterationsTried = 12;
// Two scale rules that are closer than this on some shape count as one there.
constexpr double kLeastScaleChange = 0.05;

std::string scale_in_words(const std::string& mode, double factor) {
  std::string root = "sqrt(R/C)";
  if (mode == "spectral") root = "sqrt(max(R, C))";
  if (mode == "shape_scaling") root = "sqrt(max(1, R/C))";
  return factor == 1 ? root : fmt::format("{:g} {}", factor, root);
}

std::string scale_in_words(const Hyperparameters& muon) {
  return scale_in_words(muon.choice("scale_mode"), muon["extra_scale_factor"]);
}

void add_step_departure(std::string words, std::string_view aspect,
                        const std::vector<NewtonSchulzStep>& steps, Departures& all) {
  all.push_back({std::move(words), aspect, [steps](const MatrixStep&, MuonFormula& formula) {
                   return std::exchange(formula.steps, steps) != steps;
                 }});
}

void add_iterations(const Hyperparameters& declared, Departures& all) {
  const auto own = static_cast<int>(declared["ns_steps"]);
  std::vector<int> counts(kMostIterationsTried);
  std::iota(counts.begin(), counts.end(), 1);
  std::ranges::stable_sort(counts, {}, [own](int count) { return std::abs(count - own); });
  for (const int count : counts) {
    Hyperparameters other = declared;
    other.set("ns_steps", count);
    add_step_departure(
        fmt::format("Newton-Schulz runs {}, not {}", counted(count, "iteration"), own),
        count == own - 1 ? "iteration count" : "", newton_schulz_steps(other), all);
  }
  add_step_departure("Newton-Schulz never runs: the update is a multiple of its input", "", {},
                     all);
  all.back().has_own_scale = true;
}

void add_coefficients(const Hyperparameters& declared, Departures& all) {
  Hyperparameters other = defaults_of(Algorithm::muon);
  other.set("ns_steps", declared["ns_steps"]);
  const std::string& own = declared.choice("coefficient_type");
  for (const std::string& type : rule_of(other).field("coefficient_type")->choices) {
    other.choose("coefficient_type", type);
    add_step_departure(fmt::format("the iteration has the {} coefficients, not {}", type,
                                   type == own ? "those that are declared" : own),
                       "coefficients", newton_schulz_steps(other), all);
  }
}

void add_scales(const Hyperparameters& declared, Departures& all) {
  const auto add = [&](const std::string& scale, const std::function<void(MuonFormula&)>& change) {
    all.push_back({fmt::format("the update of an RxC matrix is scaled by {}, not by {}", scale,
                               scale_in_words(declared)),
                   kScaleAspect, [change](const MatrixStep&, MuonFormula& formula) {
                     const MatrixPart part = formula.input.matrices.parts().front();
                     const double own = formula.scale(part.rows(), part.columns);
                     change(formula);
                     return std::fabs(formula.scale(part.rows(), part.columns) - own) >
                            kLeastScaleChange * own;
                   }});
  };
  for (const auto& rule : {std::pair<std::string, double>{"shape_scaling", 1},
                           {"spectral", 1},
                           {"spectral", 0.2},
                           {"unit_rms_norm", 1}}) {
    add(scale_in_words(rule.first, rule.second), [rule](MuonFormula& formula) {
      formula.values.choose("scale_mode", rule.first);
      formula.values.set("extra_scale_factor", rule.second);
    });
  }
  add("the same with R and C swapped",
      [](MuonFormula& formula) { formula.transposes_scale = true; });
  add("1", [](MuonFormula& formula) {
    const MatrixPart part = formula.input.matrices.parts().front();
    formula.gain /= formula.scale(part.rows(), part.columns);
  });
  const auto add_gain = [&](const char* words, std::string_view aspect, double gain) {
    all.push_back({words, aspect, [gain](const MatrixStep&, MuonFormula& formula) {
                     formula.gain = gain;
                     return true;
                   }});
  };
  add_gain("the momentum is updated, but only the decay reaches the weights", kSizeAspect, 0);
  add_gain("the update is added to the weights, not subtracted", "", -1);
  add_gain("the update is twice the declared one", kSizeAspect, 2);
}

void add_decays(Departures& all) {
  const auto add = [&](const char* words, std::string_view aspect, void (*change)(MuonFormula&)) {
    all.push_back({words, aspect, [change](const MatrixStep& step, MuonFormula& formula) {
                     change(formula);
                     return step.update.values.weight_decay * step.update.values.lr > 0;
                   }});
  };
  add("weight decay is not applied", "weight decay",
      [](MuonFormula& formula) { formula.values.weight_decay = 0; });
  add("decay is multiplied by the update's scale, as well as by the lr", "",
      [](MuonFormula& formula) { formula.scales_decay = true; });
  add("decay is not multiplied by the learning rate; if that is meant, declare --variant "
      "unscaled-decay",
      "", [](MuonFormula& formula) { formula.values.weight_decay /= formula.values.lr; });
}

void add_sources(const Hyperparameters& declared, Departures& all) {
  const auto add = [&](const char* words, std::string_view aspect, Source source) {
    all.push_back({words, aspect, [source](const MatrixStep& step, MuonFormula& formula) {
                     formula.input.source = source;
                     return step.update.values.momentum > 0;
                   }});
  };
  if (declared.nesterov) {
    add("Nesterov momentum is not applied", "Nesterov momentum", Source::momentum);
  } else {
    add("the momentum is Nesterov's", "Nesterov momentum", Source::nesterov);
  }
  add("the gradient is orthogonalised, not the momentum", "", Source::gradient);
  add("the momentum of the step before is orthogonalised", "", Source::old_momentum);
}

// Whether a Muon might cut the tensor like that: evenly, and into more than vectors.
bool is_sound(const MatrixLayout& cut, const MatrixLayout& declared) {
  const int64_t group = std::accumulate(cut.row_kinds.begin(), cut.row_kinds.end(), int64_t{0});
  return cut.count * cut.rows == declared.count * declared.rows && cut.rows > 1 &&
         cut.columns % cut.column_blocks == 0 && cut.columns > cut.column_blocks &&
         std::ranges::all_of(cut.row_kinds, [](int64_t rows) { return rows > 0; }) &&
         (group == 0 || cut.rows % group == 0) && cut != declared;
}

void add_cut(std::string words, std::string_view aspect,
             const std::function<void(MatrixLayout&)>& recut, Departures& all) {
  all.push_back({std::move(words), aspect,
                 [recut](const MatrixStep& step, MuonFormula& formula) {
                   recut(formula.input.matrices);
                   return is_sound(formula.input.matrices, step.update.matrices);
                 },
                 true});
}

void add_shards(Departures& all) {
  for (const int64_t count : {2, 3, 4, 6, 8, 16}) {
    const auto words = [&](const char* side) {
      return fmt::format("each of {} blocks of {} is orthogonalised on its own, as when {}", count,
                         side,
                         count == 3 ? "a fused QKV weight is split" : "shards are not gathered");
    };
    const std::string_view aspect = count == 2 ? "gathering of shards" : "";
    add_cut(
        words("rows"), aspect,
        [count](MatrixLayout& cut) {
          cut.count *= count;
          cut.rows /= count;
        },
        all);
    add_cut(
        words("columns"), aspect, [count](MatrixLayout& cut) { cut.column_blocks *= count; }, all);
  }
  add_cut(
      "the matrices of the stack are orthogonalised as one", "",
      [](MatrixLayout& cut) {
        cut.rows *= std::exchange(cut.count, 1);
        cut.column_blocks = 1;
      },
      all);
}

void add_flattening(Departures& all) {
  all.push_back(
      {"the tensor is flattened to one matrix, with a row for each index of its first "
       "dimension, although it is declared a stack",
       "",
       [](const MatrixStep& step, MuonFormula& formula) {
         const MatrixLayout& stack = step.update.matrices;
         formula.input.matrices = {1, stack.count, stack.rows * stack.columns};
         return stack.count > 1;
       },
       true});
}

void add_qkv_splits(Departures& all) {
  add_cut(
      "the fused QKV weight is orthogonalised whole, although it is to be split", "QKV split",
      [](MatrixLayout& cut) { cut.row_kinds.clear(); }, all);
  add_cut(
      "the fused QKV weight is split into blocks of adjacent rows, although its query groups "
      "interleave Q, K and V",
      "QKV split",
      [](MatrixLayout& cut) {
        const int64_t group =
            std::accumulate(cut.row_kinds.begin(), cut.row_kinds.end(), int64_t{0});
        for (int64_t& rows : cut.row_kinds) rows *= cut.rows / group;
      },
      all);
  add_cut(
      "each query group of the fused QKV weight is split and orthogonalised on its own", "",
      [](MatrixLayout& cut) {
        if (cut.row_kinds.empty()) return;
        const int64_t group =
            std::accumulate(cut.row_kinds.begin(), cut.row_kinds.end(), int64_t{0});
        cut.count *= std::exchange(cut.rows, group) / group;
      },
      all);
  add_cut(
      "the weight is split as a fused QKV with grouped queries, although it is declared whole", "",
      [](MatrixLayout& cut) {
        const int64_t keys = (cut.rows - cut.columns) / 2;
        if (cut.row_kinds.empty()) cut.row_kinds = {cut.columns, keys, keys};
      },
      all);
}

}  // namespace

std::vector<Departure> departures_from(const Hyperparameters& declared) {
  Departures all;
  add_decays(all);
  add_scales(declared, all);
  add_iterations(declared, all);
  add_coefficients(declared, all);
  add_sources(declared, all);
  add_qkv_splits(all);
  add_shards(all);
  add_flattening(all);
  return all;
}

std::string variant_in_words(const Hyperparameters& muon) {
  const std::string& type = muon.choice("coefficient_type");
  const std::string scale = scale_in_words(muon);
  const bool sums = muon["sums_gradients"] != 0;
  const char* owner = sums ? "" : "Megatron's ";
  if (type == "simple" && scale == scale_in_words("shape_scaling", 1) && !sums)
    owner = "PyTorch's, DeepSpeed's and Keller Jordan's ";
  if (type == "simple" && scale == scale_in_words("spectral", 0.2))
    owner = sums ? "Moonlight's " : "PyTorch's match_rms_adamw ";
  return fmt::format("{}Muon ({}Nesterov, {}, scaled by {})", owner, muon.nesterov ? "" : "no ",
                     counted(static_cast<int64_t>(muon["ns_steps"]), type + " iteration"), scale);
}

}  // namespace optbench::verify
