#include "lib/step/trace/fingerprint.h"

#include <cmath>
#include <numeric>

#include "lib/reference/rounding.h"

namespace optbench::subject {
namespace {

using Ends = Fingerprint::Ends;

constexpr int64_t kValuesAtEachEnd = 16;
// Two independent samples reach this correlation with a chance of 1e-10 if they have 32 values, and
// of 2e-3 if they have only kFewestToCorrelate.
constexpr double kCorrelated = 0.87;
constexpr size_t kFewestToCorrelate = 8;
// With a Moves::gap() below this, a model is on the earlier state's path, however few its weights.
constexpr double kLargestGapOnPath = 0.1;
// A correlation above this means that one vector is a multiple of the other, up to fp32 rounding.
constexpr double kProportional = 1 - 1e-13;

Ends ends_of(const TraceFile& file, size_t index, TraceArray array) {
  const int64_t saved = file.extent(index).saved();
  const auto length = static_cast<size_t>(std::min(saved, 2 * kValuesAtEachEnd));
  Ends ends{std::vector<float>(length), file.saved[index].whole.digests[array.slot]};
  file.read(index, array, 0, std::span(ends.values).first(length / 2));
  const std::span<float> last = std::span(ends.values).subspan(length / 2);
  file.read(index, array, saved - std::ssize(last), last);
  return ends;
}

bool are_equal(const Ends& a, const Ends& b) {
  return a.values == b.values && (a.digest.empty() || b.digest.empty() || a.digest == b.digest);
}

bool is_narrowed(const Ends& exact, const Ends& rounded) {
  const auto rounds_to = [&](DType dtype) {
    std::vector<float> values = exact.values;
    reference::round_nearest(dtype, values);
    return values == rounded.values && values != exact.values;
  };
  return rounds_to(DType::bf16) || rounds_to(DType::fp16);
}

double correlation(const Ends& a, const Ends& b) {
  const size_t count = a.values.size();
  if (count < kFewestToCorrelate || count != b.values.size()) return 0;
  const auto mean = [&](const Ends& ends) {
    return std::accumulate(ends.values.begin(), ends.values.end(), 0.0) /
           static_cast<double>(count);
  };
  const double mean_a = mean(a);
  const double mean_b = mean(b);
  double ab = 0;
  double aa = 0;
  double bb = 0;
  for (size_t i = 0; i < count; ++i) {
    ab += (a.values[i] - mean_a) * (b.values[i] - mean_b);
    aa += (a.values[i] - mean_a) * (a.values[i] - mean_a);
    bb += (b.values[i] - mean_b) * (b.values[i] - mean_b);
  }
  return aa * bb > 0 ? ab / std::sqrt(aa * bb) : 0;
}

// A new run may load the same initial weights in another dtype, or draw them at another scale.
bool is_initial(const Ends& weight, const Ends& origin) {
  return are_equal(weight, origin) || is_narrowed(origin, weight) || is_narrowed(weight, origin) ||
         (weight.values != origin.values && correlation(weight, origin) > kProportional);
}

// How far two states' weights have moved from their origin, and how alike those moves are.
struct Moves {
  double own = 0;  // sums over the values: own^2, earlier^2, own x earlier, and their count
  double earlier = 0;
  double shared = 0;
  double values = 0;

  void add(const Ends& now, const Ends& old, const Ends& origin) {
    if (now.values.size() != origin.values.size() || old.values.size() != origin.values.size())
      return;
    for (size_t i = 0; i < origin.values.size(); ++i) {
      const double own_move = double{now.values[i]} - origin.values[i];
      const double old_move = double{old.values[i]} - origin.values[i];
      own += own_move * own_move;
      earlier += old_move * old_move;
      shared += own_move * old_move;
      values += 1;
    }
  }

  // Unrelated moves of n values have a cosine with a deviation of 1 / sqrt(n).
  bool share_a_direction() const {
    return shared * std::sqrt(values) > 3 * std::sqrt(own * earlier);
  }
  // The distance between the two states, divided by the earlier state's distance from the origin.
  double gap() const { return std::sqrt(std::fabs(own + earlier - 2 * shared) / earlier); }
};

struct Tally {
  Moves moves;
  int64_t trained = 0;  // the earlier state's weights that have left their initial values
  int64_t equal = 0;
  int64_t alike = 0;  // equal after rounding to 16 bits, or equal at their ends only
  int64_t near = 0;
  double correlations = 0;
  int64_t moments = 0;
  int64_t equal_moments = 0;

  void add_weight(const Ends& now, const Ends& earlier, const Ends* origin, bool is_fresh_origin) {
    const bool has_fresh_origin = origin != nullptr && is_fresh_origin;
    if (has_fresh_origin && is_initial(earlier, *origin)) return;
    ++trained;
    if (has_fresh_origin && is_initial(now, *origin)) return;
    if (has_fresh_origin) moves.add(now, earlier, *origin);
    const bool has_own_ends = !has_fresh_origin || now.values != origin->values;
    if (are_equal(now, earlier)) {
      ++equal;
    } else if (has_own_ends && (now.values == earlier.values || is_narrowed(earlier, now))) {
      ++alike;
    }
    // A run that began from a checkpoint has initial weights that were never recorded. To rule
    // those out, `now` must be nearer to `earlier` than the checkpoint is.
    const double least = origin == nullptr || is_fresh_origin
                             ? kCorrelated
                             : std::max(kCorrelated, correlation(*origin, earlier));
    const double found = has_own_ends ? correlation(now, earlier) : 0;
    near += found > least ? 1 : 0;
    correlations += found > least ? found : 0;
  }
};

}  // namespace

Fingerprint::Fingerprint(const TraceFile& file, TraceArray::When when)
    : world_size(file.world_size),
      is_edited(file.header.edited),
      schedule_position(file.schedule_position) {
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    if (file.extent(index).saved() == 0) continue;
    const Storage& storage = file.tensors[index].storage;
    Tensor& tensor = tensors[file.tensors[index].name];
    tensor.weight = ends_of(file, index, {when, storage.weight()});
    Ends moment = ends_of(file, index, {when, storage.first_moment()});
    // Before its first update, a moment may be any one value, as Adagrad's initial accumulator is.
    const bool is_first =
        file.counts[index] <= 1 && !(when == TraceArray::When::after && file.header.updates(index));
    const float fresh = is_first && storage.has_count() ? moment.values.front() : 0;
    if (std::ranges::any_of(moment.values, [&](float value) { return value != fresh; }))
      tensor.moment = std::move(moment);
  }
}

bool Fingerprint::has_moments() const {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const auto& entry) { return !entry.second.moment.values.empty(); });
}

Likeness likeness_of(const Fingerprint& now, const Fingerprint& earlier,
                     const Fingerprint& origin) {
  const bool is_fresh_origin = !origin.has_moments();
  Tally tally;
  for (const auto& [name, old] : earlier.tensors) {
    const auto own = now.tensors.find(name);
    if (own == now.tensors.end()) continue;
    const bool has_moment = !old.moment.values.empty();
    tally.moments += has_moment ? 1 : 0;
    tally.equal_moments += has_moment && own->second.moment.values == old.moment.values ? 1 : 0;
    const auto first = origin.tensors.find(name);
    if (is_fresh_origin || has_moment)
      tally.add_weight(own->second.weight, old.weight,
                       first == origin.tensors.end() ? nullptr : &first->second.weight,
                       is_fresh_origin);
  }
  const bool is_source =
      2 * (tally.equal + tally.alike) > tally.trained || 2 * tally.equal_moments > tally.moments;
  const int64_t score = is_source ? 2 * (tally.equal + tally.equal_moments) + tally.alike : 0;
  // Biases and gains start as constants and soon lose their correlation, so a quarter is enough.
  const bool is_correlated = tally.near > 0 && 4 * tally.near >= tally.trained;
  if (!is_fresh_origin) return {score, is_correlated ? tally.correlations : 0};
  // Pruned weights, or weights tuned on other data, are correlated too, but moved another way.
  const double gap = tally.moves.gap();
  const bool is_on_path =
      gap < kLargestGapOnPath || (is_correlated && tally.moves.share_a_direction());
  return {score, is_on_path ? 1 / (1 + gap) : 0};
}

}  // namespace optbench::subject
