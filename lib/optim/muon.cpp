// Muon's scratch memory is one fp32 and two bf16 copies of the largest matrix, and two bf16 squares
// of its shorter side. A fused weight adds one fp32 copy of its largest part. For GPT-2, that is
// 22.5 MiB in all.
#include "lib/optim/muon.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/update_rule.h"
#include "lib/backend/allocation.h"
#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/newton_schulz.h"

namespace optbench::optim {
namespace {

// One of a layout's matrices. From element `first` on, it has `kind_rows` of every `group_rows`
// rows of the tensor.
struct PlacedMatrix {
  int64_t first;
  int64_t rows;
  int64_t columns;
  int64_t kind_rows;
  int64_t group_rows;

  bool is_dense_in(const MatrixLayout& layout) const {
    return rows == 1 || (rows == kind_rows && columns == layout.columns);
  }
};

template <class Visit>
void for_each_matrix(const MatrixLayout& layout, Visit visit) {
  if (layout.rows == 0 || layout.columns == 0) return;
  const std::span kinds =
      layout.row_kinds.empty() ? std::span(&layout.rows, 1) : std::span(layout.row_kinds);
  const int64_t group = std::accumulate(kinds.begin(), kinds.end(), int64_t{0});
  const int64_t width = layout.columns / layout.column_blocks;
  for (int64_t stacked = 0; stacked < layout.count; ++stacked) {
    int64_t row = stacked * layout.rows;
    for (const int64_t kind : kinds) {
      for (int64_t column = 0; column < layout.columns; column += width)
        visit(PlacedMatrix{row * layout.columns + column, layout.rows / group * kind, width, kind,
                           group});
      row += kind;
    }
  }
}

// A tensor that tp does not split is whole on each rank, which is all that `blockwise` needs.
TpMode mode_for(const TensorShare& share, TpMode asked) {
  return share.shard.is_split() ? asked : TpMode::blockwise;
}

// The matrices, or blocks of matrices, that this rank iterates on.
MatrixLayout iterated_matrices(const TensorShare& share, TpMode mode) {
  return share.shard.is_split() && mode != TpMode::duplicated ? matrices_of_shard(share)
                                                              : share.matrices;
}

// The scratch memory, in elements, that the largest of the tensors needs.
struct MuonRoom {
  int64_t directions = 0;  // under `duplicated`, of every tp rank's shard
  int64_t joined = 0;      // those shards, in the logical tensor's order
  int64_t packed = 0;      // a matrix whose rows are not adjacent in its tensor
  NewtonSchulzRoom iteration;

  MuonRoom(std::span<const TensorShare> shares, TpMode asked) {
    for (const TensorShare& share : shares) {
      const TpMode mode = mode_for(share, asked);
      const bool gathers = mode == TpMode::duplicated;
      directions = std::max(directions, share.shard.room * (gathers ? share.tp_ranks : 1));
      if (gathers) joined = std::max(joined, element_count(share.shape));
      const MatrixLayout layout = iterated_matrices(share, mode);
      for_each_matrix(layout, [&](const PlacedMatrix& matrix) {
        if (!matrix.is_dense_in(layout)) packed = std::max(packed, matrix.rows * matrix.columns);
        if (mode != TpMode::distributed) return iteration.fit(matrix.rows, matrix.columns);
        iteration.fit_shard(matrix.rows, matrix.columns, !share.shard.cuts_columns);
      });
    }
  }

  size_t float_bytes() const { return byte_size(DType::fp32, directions + joined + packed); }
};

class BlocksOverTp final : public MatrixShards {
 public:
  BlocksOverTp(const TpPeers& peers, bool splits_rows) : peers_(peers), splits_rows_(splits_rows) {}

  bool splits_rows() const override { return splits_rows_; }
  double sum(double squares) override {
    const std::vector<double> all = comm::gather_values(*peers_.group, "a matrix's norm", squares);
    return std::accumulate(all.begin(), all.end(), 0.0);
  }
  void sum(uint16_t* codes, int64_t count) override {
    peers_.sum(kGramSum, codes, DType::bf16, count);
  }

 private:
  const TpPeers& peers_;
  bool splits_rows_;
};

float muon_step_size(const Hyperparameters& values, int64_t rows, int64_t columns) {
  const std::string& mode = values.choice("scale_mode");
  const auto height = static_cast<double>(rows);
  const auto width = static_cast<double>(columns);
  double square = std::max(height, width);
  if (mode != "spectral") square = (mode == "shape_scaling" ? square : height) / width;
  return static_cast<float>(values.lr * (values["extra_scale_factor"] * std::sqrt(square)));
}

class Muon final : public StagedRule {
 public:
  Muon(backend::Backend& backend, const MuonRoom& room, const Options& options)
      : backend_(backend),
        tp_mode_(options.muon_tp_mode),
        iteration_(backend, options.gemm, room.iteration),
        // The gather of tp's shards also moves the padding after a short one.
        memory_(room.joined > 0 ? backend::allocate_zeros(backend, room.float_bytes())
                                : backend.allocate(room.float_bytes())),
        directions_(reinterpret_cast<float*>(memory_.get())),
        joined_(directions_ + room.directions),
        packed_(joined_ + room.joined) {}

  float* directions_of(const TensorShare& share) const override {
    const bool gathers = mode_for(share, tp_mode_) == TpMode::duplicated;
    return directions_ + (gathers ? share.tp_rank * share.shard.room : 0);
  }

  void run(const StagedStep& step) override {
    for (const StagedStep::Tensor& tensor : step.tensors) {
      kernels::Coefficients c = tensor.coefficients;
      step.advance(tensor, c);
      transform(tensor, step.peers);
      c.flags[kernels::Kernel<kernels::Rule::muon>::moves_weight] = true;
      step.descend(tensor, c);
    }
  }

 private:
  // `count` runs of `width` floats, which lie `pitch` apart in `spread` and end to end in `dense`.
  struct Runs {
    float* spread;
    int64_t pitch;
    float* dense;
    int64_t count;
    int64_t width;
  };
  enum class Way : uint8_t { pack, unpack };

  void copy(const Runs& runs, Way way) const {
    const size_t bytes = byte_size(DType::fp32, runs.width);
    const size_t pitch = byte_size(DType::fp32, runs.pitch);
    const auto count = static_cast<size_t>(runs.count);
    backend_.copy_rows(way == Way::pack
                           ? backend::RowCopy{runs.spread, pitch, runs.dense, bytes, count, bytes}
                           : backend::RowCopy{runs.dense, bytes, runs.spread, pitch, count, bytes});
  }

  void copy_shard(const TensorShare& share, int rank, Way way) const {
    const ElementMap map = share.elements_of(rank);
    copy({joined_ + map.base, map.stride, directions_ + rank * share.shard.room,
          element_count(share.shape) / map.stride, map.run},
         way);
  }

  void copy_matrix(float* tensor, int64_t pitch, const PlacedMatrix& matrix, Way way) const {
    const int64_t groups = matrix.rows / matrix.kind_rows;
    const int64_t length = matrix.kind_rows * matrix.columns;
    float* const first = tensor + matrix.first;
    if (matrix.columns == pitch)
      return copy({first, matrix.group_rows * pitch, packed_, groups, length}, way);
    for (int64_t group = 0; group < groups; ++group)
      copy({first + group * matrix.group_rows * pitch, pitch, packed_ + group * length,
            matrix.kind_rows, matrix.columns},
           way);
  }

  void transform(const StagedStep::Tensor& tensor, const TpPeers& peers) {
    const backend::ProfilerRange range(backend_, "optbench transform");
    const TensorShare& share = *tensor.share;
    if (mode_for(share, tp_mode_) != TpMode::duplicated)
      return orthogonalise(tensor, directions_, peers);
    peers.group->all_gather(kMatrixGather, directions_, byte_size(DType::fp32, share.shard.room));
    for (int rank = 0; rank < share.tp_ranks; ++rank) copy_shard(share, rank, Way::unpack);
    orthogonalise(tensor, joined_, peers);
    copy_shard(share, share.tp_rank, Way::pack);
  }

  void orthogonalise(const StagedStep::Tensor& tensor, float* values, const TpPeers& peers) {
    const TensorShare& share = *tensor.share;
    const Hyperparameters& settings = *tensor.in_force;
    const std::vector<NewtonSchulzStep> steps = newton_schulz_steps(settings);
    const TpMode mode = mode_for(share, tp_mode_);
    const bool is_block = mode == TpMode::distributed;
    BlocksOverTp blocks(peers, !share.shard.cuts_columns);
    // Under `distributed`, the step size is that of the whole matrix.
    const int64_t down = is_block && blocks.splits_rows() ? share.tp_ranks : 1;
    const int64_t across = is_block && !blocks.splits_rows() ? share.tp_ranks : 1;

    const MatrixLayout layout = iterated_matrices(share, mode);
    for_each_matrix(layout, [&](const PlacedMatrix& matrix) {
      const bool is_dense = matrix.is_dense_in(layout);
      float* const dense = is_dense ? values + matrix.first : packed_;
      if (!is_dense) copy_matrix(values, layout.columns, matrix, Way::pack);
      iteration_.orthogonalise(dense, matrix.rows, matrix.columns, steps, settings.eps,
                               is_block ? &blocks : nullptr);
      backend_.accumulate({kernels::Codec::fp32, dense, nullptr, matrix.rows * matrix.columns,
                           muon_step_size(settings, down * matrix.rows, across * matrix.columns)});
      if (!is_dense) copy_matrix(values, layout.columns, matrix, Way::unpack);
    });
  }

  backend::Backend& backend_;
  TpMode tp_mode_;
  NewtonSchulz iteration_;
  Memory memory_;  // holds the three arrays below, which MuonRoom describes
  float* directions_;
  float* joined_;
  float* packed_;
};

}  // namespace

MatrixLayout matrices_of_shard(const TensorShare& share) {
  const TensorShard& shard = share.shard;
  MatrixLayout layout = share.matrices;
  bool is_even = share.shape.size() == 2 && layout.count == 1 && layout.rows == share.shape[0] &&
                 shard.pitch * share.tp_ranks == shard.elements.stride;
  if (is_even && shard.cuts_columns) {
    const int64_t sections = layout.columns / shard.elements.stride;
    is_even = layout.column_blocks == 1 || layout.column_blocks == sections;
    layout.columns /= share.tp_ranks;
  } else if (is_even) {
    const int64_t group =
        std::accumulate(layout.row_kinds.begin(), layout.row_kinds.end(), int64_t{0});
    layout.rows /= share.tp_ranks;
    is_even = group == 0 ||
              (layout.rows % group == 0 && shard.elements.stride == element_count(share.shape));
  }
  if (is_even) return layout;
  throw InputError(
      fmt::format("tp {} does not cut the matrices of {} into equal blocks, so Muon's tp mode must "
                  "be duplicated",
                  share.tp_ranks, quote(share.name)));
}

void add_muon_cost(std::span<const TensorShare> shares, const Options& options, StagedCost& cost) {
  const MuonRoom room(shares, options.muon_tp_mode);
  cost.scratch_bytes += room.float_bytes() + room.iteration.bytes();
  for (const TensorShare& share : shares) {
    const TpMode mode = mode_for(share, options.muon_tp_mode);
    if (mode == TpMode::duplicated)
      cost.collectives.push_back({kMatrixGather, DType::fp32, share.shard.room * share.tp_ranks});
    if (mode != TpMode::distributed) continue;
    for_each_matrix(matrices_of_shard(share), [&](const PlacedMatrix& block) {
      const int64_t side = share.shard.cuts_columns ? block.rows : block.columns;
      cost.collectives.push_back({kGramSum, DType::bf16, side * side,
                                  static_cast<int64_t>(share.values["ns_steps"]), true});
    });
  }
}

std::unique_ptr<StagedRule> make_muon(backend::Backend& backend,
                                      std::span<const TensorShare> shares, const Options& options) {
  return std::make_unique<Muon>(backend, MuonRoom(shares, options.muon_tp_mode), options);
}

// X X' and A A are symmetric, so each takes half of a product; B X takes a whole one.
double iteration_work(const MatrixLayout& matrices) {
  double work = 0;
  for_each_matrix(matrices, [&](const PlacedMatrix& matrix) {
    const auto side = static_cast<double>(std::min(matrix.rows, matrix.columns));
    const auto length = static_cast<double>(std::max(matrix.rows, matrix.columns));
    work += side * side * (3 * length + side) / 2;
  });
  return work;
}

}  // namespace optbench::optim
