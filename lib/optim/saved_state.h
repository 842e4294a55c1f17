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

// One array of an optimizer, in its back end's memory or on the host.
struct Region {
  std::string dtype;
  Shape shape;
  std::byte* data = nullptr;
  bool on_host = false;

  size_t bytes() const { return element_bytes(dtype) * static_cast<size_t>(element_count(shape)); }
  void read(backend::Backend& backend, size_t offset, std::span<std::byte> into) const;
};

std::map<std::string, Region> regions_of(const Engine& engine);
Progress progress_of(const Engine& engine);

// Saved arrays: their dtypes, shapes and sizes, and a way to read a piece of one.
struct SavedArrays {
  std::map<std::string, StoredTensor> headers;
  std::function<void(const std::string& name, size_t offset, std::span<std::byte> into)> read;
};

// Calls visit(offset, buffer) for each piece of an array, so that none is held whole.
void for_each_piece(size_t bytes, const std::function<void(size_t, std::span<std::byte>)>& visit);

// Loads saved state. Throws InputError for the first mismatch, before it changes anything.
void restore(Engine& engine, const Progress& progress, const SavedArrays& arrays);
// The two halves of restore, checking and then loading, for everything but the arrays.
void require_fitting(const Engine& engine, const Progress& progress);
void adopt_progress(Engine& engine, const Progress& progress);

}  // namespace optbench::optim
