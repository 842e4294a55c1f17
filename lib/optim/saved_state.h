// What a state dict and a checkpoint file have in common: which arrays there are, and when saved
// state fits an optimizer.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "lib/core/io/safetensors.h"
#include "lib/optim/engine.h"
#include "lib/optim/state_dict.h"

namespace optbench::optim {

// Saved arrays: their dtypes, shapes and sizes, and a way to read a piece of one.
struct SavedArrays {
  std::map<std::string, StoredTensor> headers;
  std::function<void(const std::string& name, size_t offset, std::span<std::byte> into)> read;

  // Calls visit(offset, bytes) for each piece of an array in turn, so that it is never held whole.
  void for_each_piece(const std::string& name,
                      const std::function<void(size_t, std::span<const std::byte>)>& visit) const;
};

// The arrays are read from the engine itself, so it must not change or end meanwhile.
SavedArrays arrays_to_save(const Engine& engine);
Progress progress_of(const Engine& engine);

// A tensor's count. Throws InputError if it has none, or one that cannot be.
int64_t step_of(const Progress& saved, const std::string& name);
// What Progress::Tensor::formats says. That leaves out the rounding and the gradient's dtype.
Storage storage_described(const std::string& formats, Algorithm algorithm);

// Loads saved state. Throws InputError for the first mismatch, before it changes anything.
void restore(Engine& engine, const Progress& progress, const SavedArrays& arrays);
// The two halves of restore, checking and then loading, for everything but the arrays.
void require_fitting(const Engine& engine, const Progress& progress);
void adopt_progress(Engine& engine, const Progress& progress);

}  // namespace optbench::optim
