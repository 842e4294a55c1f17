// Muon's orthogonalisation of one matrix, on a back end. lib/reference defines its arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/backend/backend.h"
#include "lib/core/newton_schulz_steps.h"

namespace optbench::optim {

// The ranks that each hold a block of one matrix, as in Megatron's `distributed` mode. The
// dimension that is split is summed over in A = X X', whichever is the longer.
class MatrixShards {
 public:
  virtual ~MatrixShards() = default;

  // Whether each rank has some of the rows, and not some of the columns.
  virtual bool splits_rows() const = 0;
  // Both sum over the ranks, and must give every rank the same bits.
  virtual double sum(double squares) = 0;
  // In place, on bf16 codes in the back end's memory.
  virtual void sum(uint16_t* codes, int64_t count) = 0;
};

// What the iteration holds, for the largest of the matrices that it has been told of.
struct NewtonSchulzRoom {
  int64_t elements = 0;  // of X
  int64_t side = 0;      // of A

  void fit(int64_t rows, int64_t columns);
  void fit_shard(int64_t rows, int64_t columns, bool splits_rows);
  // Two bf16 copies of X, two of A, and the norm's lanes.
  size_t bytes() const;
};

class NewtonSchulz {
 public:
  // Allocates room.bytes(). Throws ResourceError if a native product's library cannot be loaded.
  NewtonSchulz(backend::Backend& backend, kernels::Gemm gemm, const NewtonSchulzRoom& room);

  // Replaces a dense, row-major fp32 matrix in the back end's memory with the iteration's result,
  // whose values are bf16's. The work is queued like a launch. With `shards`, the matrix is this
  // rank's block, and every rank must call.
  void orthogonalise(float* matrix, int64_t rows, int64_t columns,
                     std::span<const NewtonSchulzStep> steps, double eps,
                     MatrixShards* shards = nullptr);

 private:
  backend::Backend& backend_;
  kernels::Gemm gemm_;
  NewtonSchulzRoom room_;
  Memory memory_;
};

}  // namespace optbench::optim
