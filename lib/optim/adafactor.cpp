// Adafactor takes a tensor's last two dimensions as matrices of R rows and C columns. With the
// scaled gradient g, and w = t^beta2_decay:
//
//   r = (1 - w) r + w (the mean of g^2 over each row + e)        c likewise, over each column
//   u = g / max(sqrt(r / max(the mean of r, l)) sqrt(c), l)
//   alpha = rho max(RMS(p), eps2)                                or rho, without scale_parameter
//   x = alpha u / max(RMS(u) / d, 1)                             or its average m, with momentum
//   p = p - (x + k p)
//
// PyTorch's form has e = 0, l = eps1 and k = lr wd. That of transformers has e = eps1, l = 0 and
// k = wd alpha. rho is the lr; relative_step caps it at 1 / sqrt(t), and warmup_init first
// multiplies it by t. A vector has an r for each element, and u = g / max(sqrt(r), l).
// lib/reference/rules/adafactor.h fixes the roundings.
//
// The scratch memory is one fp32 copy of the largest tensor, and the host waits twice for each.
#include "lib/optim/adafactor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/update_rule.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/exact_norms.h"

namespace optbench::optim {
namespace {

using AdafactorKernel = kernels::Kernel<kernels::Rule::adafactor>;

// A sum over a whole tensor is taken as one over rows of this length, and then over those.
constexpr int64_t kFlatRow = 4096;

// A shape's last two dimensions are its matrices. A vector has no lines.
struct Lines {
  explicit Lines(const Shape& shape) : length(element_count(shape)) {
    if (shape.size() < 2 || length == 0) return;
    height = shape[shape.size() - 2];
    width = shape.back();
    rows = length / width;
    columns = length / height;
  }

  int64_t count() const { return rows + columns; }
  int64_t flat_rows() const { return ceil_div(length, kFlatRow); }
  // Lines are numbered with the rows of all matrices first, and then their columns.
  int64_t first_element(int64_t line) const {
    if (line < rows) return line * width;
    return (line - rows) / width * height * width + (line - rows) % width;
  }
  int64_t row_of(int64_t element) const { return element / width; }
  int64_t column_of(int64_t element) const {
    return rows + element / (height * width) * width + element % width;
  }

  int64_t length;
  int64_t height = 1;
  int64_t width = 1;
  int64_t rows = 0;  // of all the matrices
  int64_t columns = 0;
};

// The scratch memory, in elements, that the largest of the shards needs.
struct AdafactorRoom {
  int64_t directions = 0;
  int64_t roots = 0;
  int64_t sums = 0;

  explicit AdafactorRoom(std::span<const TensorShare> shares) {
    for (const TensorShare& share : shares) {
      if (share.values["beta2_decay"] > 0 || share.values["d"] == 0)
        throw InputError(
            fmt::format("parameter {}: Adafactor needs a beta2_decay of at most 0, and a d above 0",
                        quote(share.name)));
      const Lines own(share.shard.shape);
      directions = std::max(directions, own.length);
      roots = std::max(roots, own.count());
      sums = std::max(sums, own.count() + own.flat_rows());
    }
  }

  size_t sum_bytes() const { return static_cast<size_t>(ceil_div(sums, 8)) * 64; }
  size_t bytes() const { return sum_bytes() + byte_size(DType::fp32, directions + roots); }
};

kernels::CodedValues weights_of(const kernels::TensorWork& work) {
  const kernels::StateArray& master = work.state[kernels::kWeight];
  if (work.formats.master == kernels::Codec::none) return {work.formats.param, work.param};
  return {work.formats.master, master.codes, master.scales,
          work.block == kPerTensor ? work.length : work.block,
          static_cast<const uint16_t*>(work.param)};
}

// Gives the coefficients of the second pass their step size and decay.
void set_step_size(const Hyperparameters& values, float weight_rms, float direction_rms,
                   kernels::Coefficients& c) {
  const auto t = static_cast<double>(c.step);
  double lr = values["warmup_init"] != 0 ? values.lr * t : values.lr;
  if (values["relative_step"] != 0) lr = std::min(lr, 1 / std::sqrt(t));
  auto alpha = static_cast<float>(lr);
  if (values["scale_parameter"] != 0)
    alpha *= std::max(weight_rms, static_cast<float>(values["eps2"]));
  c.step_size = alpha / std::max(direction_rms / static_cast<float>(values["d"]), 1.0F);
  if (values.choice("form") == "transformers")
    c.decay = static_cast<float>(values.weight_decay) * alpha;
}

class Adafactor final : public StagedRule {
 public:
  Adafactor(backend::Backend& backend, const AdafactorRoom& room)
      : backend_(backend),
        memory_(backend.allocate(room.bytes())),
        sums_(reinterpret_cast<double*>(memory_.get())),
        directions_(reinterpret_cast<float*>(memory_.get() + room.sum_bytes())),
        roots_(directions_ + room.directions),
        host_sums_(static_cast<size_t>(room.sums)),
        host_roots_(static_cast<size_t>(room.roots)) {}

  float* directions_of(const TensorShare& /*share*/) const override { return directions_; }

  // The average of squares goes to the first pass, and the momentum to the second.
  void share_moments(const ManagedTensor& tensor, kernels::TensorWork& advance,
                     kernels::TensorWork& descend) const override {
    const int momentum = state_index(tensor.storage, Slot::exp_avg);
    descend.formats.moment[0] = state_codec(advance.formats, momentum);
    descend.state[kernels::kFirstMoment] = advance.state[momentum];
    std::ranges::fill(std::span(advance.formats.moment).subspan(1), kernels::Codec::none);
  }

  void run(const StagedStep& step) override {
    for (const StagedStep::Tensor& tensor : step.tensors) {
      const Work work{step, tensor, Lines(tensor.share->shape), Lines(tensor.share->shard.shape)};
      if (work.whole.length > 0) update(work);
    }
  }

 private:
  struct Work {
    const StagedStep& step;
    const StagedStep::Tensor& tensor;
    Lines whole;
    Lines own;  // of this rank's shard

    const kernels::TensorWork& arrays() const { return tensor.managed->work; }
    comm::Communicator* group() const {
      return tensor.share->shard.is_split() ? step.peers.group : nullptr;
    }
    // No term of a sum meets more additions, in a line or in a sum of lines.
    int64_t depth() const { return whole.width + whole.rows + kFlatRow + whole.flat_rows(); }
    int64_t logical_line(int64_t line) const {
      const int64_t element = tensor.share->shard.elements.logical(own.first_element(line));
      return line < own.rows ? whole.row_of(element) : whole.column_of(element);
    }
    float rms(float norm) const {
      return static_cast<float>(norm / std::sqrt(static_cast<double>(whole.length)));
    }
    kernels::LineSums over_lines(double* sums) const {
      return {{arrays().formats.grad, tensor.managed->parameter.grad},
              own.length,
              own.height,
              own.width,
              sums};
    }
    kernels::LineSums over_all(const kernels::CodedValues& values, double* sums) const {
      return {values, own.length, own.flat_rows(), kFlatRow, sums};
    }
  };

  void update(const Work& work) {
    kernels::Coefficients c = work.tensor.coefficients;
    const std::span<const float> norms = measure(work);
    const float weight_rms = work.rms(norms.back());
    int64_t sums = work.own.flat_rows();
    if (work.own.rows > 0) {
      advance_lines(work, norms);
      divide(work);
      sums = work.own.rows;
    } else if (work.own.length > 0) {
      work.step.advance(work.tensor, c);
      backend_.sum_lines(work.over_all({kernels::Codec::fp32, directions_}, sums_));
    }
    set_step_size(*work.tensor.in_force, weight_rms, work.rms(norm_of_directions(work, sums)), c);
    c.flags[AdafactorKernel::moves_weight] = true;
    work.step.descend(work.tensor, c);
  }

  std::span<const double> download_sums(int64_t count) {
    const auto sums = std::span(host_sums_).first(static_cast<size_t>(count));
    if (count > 0) backend_.download(sums_, sums.size_bytes(), sums.data());
    return sums;
  }

  // The norm of each logical line of the gradient, and last that of the weight.
  std::span<const float> measure(const Work& work) {
    const backend::ProfilerRange range(backend_, "optbench transform");
    const Lines& own = work.own;
    if (own.rows > 0) {
      kernels::LineSums lines = work.over_lines(sums_);
      lines.column_sums = sums_ + own.rows;
      backend_.sum_lines(lines);
    }
    if (own.length > 0)
      backend_.sum_lines(work.over_all(weights_of(work.arrays()), sums_ + own.count()));
    const std::span<const double> sums = download_sums(own.count() + own.flat_rows());
    const std::span<double> parts = norms_.begin(work.whole.count() + 1, work.group());
    for (int64_t line = 0; line < own.count(); ++line)
      parts[static_cast<size_t>(work.logical_line(line))] = sums[static_cast<size_t>(line)];
    parts.back() = std::accumulate(sums.begin() + own.count(), sums.end(), 0.0);
    return norms_.finish(work.depth(), [this, &work](int64_t sum) { return terms_of(work, sum); });
  }

  Terms terms_in(kernels::Codec codec, void* codes, int64_t count) const {
    return {count, [array = CodedArray{backend_, codec, {codes, nullptr}, count, kPerTensor}](
                       int64_t begin, std::span<float> values) { array.read(begin, values); }};
  }

  // A line is copied into the directions, which are not yet in use.
  Terms terms_of(const Work& work, int64_t sum) const {
    const ManagedTensor& tensor = *work.tensor.managed;
    if (sum == work.whole.count())
      return {work.own.length, [this, &tensor](int64_t begin, std::span<float> values) {
                StateAccess(backend_, tensor).read(tensor.storage.weight(), begin, values);
              }};
    int64_t line = 0;
    while (line < work.own.count() && work.logical_line(line) != sum) ++line;
    if (line == work.own.count()) return {};
    const DType dtype = tensor.storage.grad;
    const bool is_row = line < work.own.rows;
    const int64_t count = is_row ? work.own.width : work.own.height;
    const auto* first = static_cast<const std::byte*>(tensor.parameter.grad) +
                        byte_size(dtype, work.own.first_element(line));
    backend_.copy_rows({first, byte_size(dtype, is_row ? 1 : work.own.width), directions_,
                        byte_size(dtype, 1), static_cast<size_t>(count), byte_size(dtype, 1)});
    return terms_in(codec_of(dtype), directions_, count);
  }

  // Updates the moments of the logical lines, and uploads the roots of this rank's.
  void advance_lines(const Work& work, std::span<const float> norms) {
    const Lines& whole = work.whole;
    const kernels::Coefficients& c = work.tensor.coefficients;
    moments_.resize(static_cast<size_t>(whole.count()));
    for (const bool is_rows : {true, false}) {
      const auto first = static_cast<size_t>(is_rows ? 0 : whole.rows);
      const auto lines = std::span(moments_).subspan(
          first, static_cast<size_t>(is_rows ? whole.rows : whole.columns));
      const Slot slot = is_rows ? Slot::row_var : Slot::col_var;
      void* stored = work.arrays().state[state_index(work.tensor.managed->storage, slot)].codes;
      backend_.download(stored, lines.size_bytes(), lines.data());
      const auto length = static_cast<double>(is_rows ? whole.width : whole.height);
      for (size_t line = 0; line < lines.size(); ++line) {
        const double norm = double{norms[first + line]} * work.step.grad_scale;
        const auto square = static_cast<float>(norm * norm / length);
        lines[line] = c.own[AdafactorKernel::old_v] * lines[line] +
                      c.own[AdafactorKernel::new_v] * (square + c.own[AdafactorKernel::added]);
      }
      backend_.upload(lines.data(), lines.size_bytes(), stored);
    }
    for (auto rows = moments_.begin(); rows < moments_.begin() + whole.rows; rows += whole.height) {
      const auto mean = static_cast<float>(std::accumulate(rows, rows + whole.height, 0.0) /
                                           static_cast<double>(whole.height));
      const float divisor = std::max(mean, c.own[AdafactorKernel::least]);
      std::for_each(rows, rows + whole.height, [&](float& moment) { moment /= divisor; });
    }
    for (int64_t line = 0; line < work.own.count(); ++line)
      host_roots_[static_cast<size_t>(line)] =
          std::sqrt(moments_[static_cast<size_t>(work.logical_line(line))]);
    backend_.upload(host_roots_.data(), byte_size(DType::fp32, work.own.count()), roots_);
  }

  // Makes a matrix's directions, and the sums of their rows.
  void divide(const Work& work) const {
    const backend::ProfilerRange range(backend_, "optbench transform");
    const kernels::Coefficients& c = work.tensor.coefficients;
    kernels::LineSums lines = work.over_lines(sums_);
    lines.division = {directions_, roots_, roots_ + work.own.rows, c.sign * work.step.grad_scale,
                      c.own[AdafactorKernel::least]};
    backend_.sum_lines(lines);
  }

  // From the first `count` sums.
  float norm_of_directions(const Work& work, int64_t count) {
    const std::span<const double> sums = download_sums(count);
    norms_.begin(1, work.group()).front() = std::accumulate(sums.begin(), sums.end(), 0.0);
    const auto terms = [this, &work](int64_t /*sum*/) {
      return terms_in(kernels::Codec::fp32, directions_, work.own.length);
    };
    return norms_.finish(work.depth(), terms).front();
  }

  backend::Backend& backend_;
  Memory memory_;  // holds the three arrays below, which AdafactorRoom describes
  double* sums_;
  float* directions_;
  float* roots_;
  std::vector<double> host_sums_;
  std::vector<float> host_roots_;
  std::vector<float> moments_;  // of the logical lines
  ExactNorms norms_;
};

}  // namespace

void add_adafactor_cost(std::span<const TensorShare> shares, const Options& /*options*/,
                        StagedCost& cost) {
  cost.scratch_bytes += AdafactorRoom(shares).bytes();
  for (const TensorShare& share : shares) {
    // Each rank gives a double for each line, for the weight, and for the directions.
    if (share.shard.is_split())
      cost.collectives.push_back(
          {kSumsGather, DType::fp32, 2 * (Lines(share.shape).count() + 2) * share.tp_ranks});
  }
}

std::unique_ptr<StagedRule> make_adafactor(backend::Backend& backend,
                                           std::span<const TensorShare> shares,
                                           const Options& /*options*/) {
  return std::make_unique<Adafactor>(backend, AdafactorRoom(shares));
}

}  // namespace optbench::optim
