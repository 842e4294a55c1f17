#include "lib/optim/distributed/reshard.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "lib/backend/cpu_backend.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/state_access.h"
#include "lib/optim/state_arrays.h"

namespace optbench::optim {
namespace {

// Elements that follow one another both in a saved piece and in the wanted one.
struct Run {
  const SavedPiece* source;
  int64_t from;
  int64_t to;
  int64_t length;
};

bool same_shard(const ElementMap& a, const ElementMap& b) {
  return a.from(-a.first) == b.from(-b.first);
}

int64_t left_in_run(const ElementMap& map, int64_t index) {
  return map.run - (map.first + index) % map.run;
}

void require_well_formed(const Storage& storage, const SavedPiece& saved,
                         const SavedPiece& wanted) {
  if (saved.shape != wanted.shape) {
    throw InputError(fmt::format("parameter {} was saved with shape {}, and now has {}",
                                 quote(wanted.name), to_text(saved.shape), to_text(wanted.shape)));
  }
  for (const ArraySpec& array : arrays_of(storage, saved.shape, saved.piece.length)) {
    const auto found = saved.arrays.find(array.key);
    if (found == saved.arrays.end() || found->second.dtype != array.dtype ||
        found->second.bytes.size() != array.bytes()) {
      throw InputError(fmt::format("a piece of {} lacks its {} values of {}", quote(wanted.name),
                                   array.length, array.key));
    }
  }
}

std::vector<Run> runs_of(std::span<const SavedPiece* const> saved, const SavedPiece& wanted) {
  const auto& [map, length] = wanted.piece;
  std::vector<Run> runs;
  size_t last = 0;
  for (int64_t at = 0; at < length; at += runs.back().length) {
    const int64_t element = map.logical(at);
    size_t tried = 0;
    for (; tried < saved.size(); ++tried, last = (last + 1) % saved.size()) {
      const Piece& source = saved[last]->piece;
      const int64_t from = source.elements.count_before(element, source.length);
      if (from == source.length || source.elements.logical(from) != element) continue;
      int64_t count = std::min(length - at, source.length - from);
      if (!same_shard(map, source.elements))
        count = std::min({count, left_in_run(map, at), left_in_run(source.elements, from)});
      runs.push_back({saved[last], from, at, count});
      break;
    }
    if (tried == saved.size())
      throw InputError(
          fmt::format("no saved piece holds element {} of {}", element, quote(wanted.name)));
  }
  return runs;
}

bool keeps_scales(const SlotFormat& format, const std::vector<Run>& runs,
                  const SavedPiece& wanted) {
  return std::all_of(runs.begin(), runs.end(), [&](const Run& run) {
    const SavedPiece& source = *run.source;
    if (format.block == kPerTensor)
      return runs.size() == 1 && source.piece.length == wanted.piece.length;
    return (same_shard(source.piece.elements, wanted.piece.elements) ||
            (source.keeps_blocks && wanted.keeps_blocks)) &&
           run.from % format.block == run.to % format.block;
  });
}

void copy_slot(const SlotFormat& format, const std::string& key, const std::vector<Run>& runs,
               SavedPiece& wanted) {
  const int64_t block = format.block == kPerTensor ? kMaxElements : format.block;
  for (const Run& run : runs) {
    std::memcpy(wanted.arrays.at(key).bytes.data() + format.code_bytes(run.to),
                run.source->arrays.at(key).bytes.data() + format.code_bytes(run.from),
                format.code_bytes(run.length));
    if (!format.scaled) continue;
    std::memcpy(
        wanted.arrays.at(key + ".scales").bytes.data() + byte_size(DType::fp32, run.to / block),
        run.source->arrays.at(key + ".scales").bytes.data() +
            byte_size(DType::fp32, run.from / block),
        byte_size(DType::fp32, ceil_div(run.to + run.length, block) - run.to / block));
  }
}

void rescale_slot(const SlotFormat& format, const std::string& key, const std::vector<Run>& runs,
                  SavedPiece& wanted) {
  const std::shared_ptr<backend::Backend> host =
      backend::make_cpu_backend({.threads = 1, .isa = ""});
  // Only `wanted` is written, so casting the const away is safe.
  const auto array_in = [&](const SavedPiece& saved) {
    auto& arrays = const_cast<SavedPiece&>(saved).arrays;
    auto* scales = reinterpret_cast<float*>(arrays.at(key + ".scales").bytes.data());
    return CodedArray{*host,
                      codec_of(format),
                      {arrays.at(key).bytes.data(), scales},
                      saved.piece.length,
                      format.block};
  };
  std::vector<float> values(static_cast<size_t>(wanted.piece.length));
  for (const Run& run : runs)
    array_in(*run.source).read(run.from, {values.data() + run.to, static_cast<size_t>(run.length)});
  array_in(wanted).write(source_of(values));
}

}  // namespace

bool may_overlap(const Piece& a, const Piece& b) {
  if (a.length == 0 || b.length == 0) return false;
  const ElementMap& x = a.elements;
  const ElementMap& y = b.elements;
  const bool side_by_side =
      x.stride == y.stride && (x.base + x.run <= y.base || y.base + y.run <= x.base);
  return !side_by_side && x.logical(0) <= y.logical(b.length - 1) &&
         y.logical(0) <= x.logical(a.length - 1);
}

void assemble(const Storage& storage, std::span<const SavedPiece* const> saved,
              SavedPiece& wanted) {
  for (const SavedPiece* source : saved) require_well_formed(storage, *source, wanted);
  // A delayed FP8 scale and its history are the whole tensor's, so every piece has the same.
  if (storage.fp8.scaling == Fp8Scaling::delayed && element_count(wanted.shape) > 0) {
    if (saved.empty())
      throw InputError(fmt::format("no piece of {} was saved", quote(wanted.name)));
    for (const char* key : {"param.scales", "param.delayed"})
      wanted.arrays.at(key) = saved.front()->arrays.at(key);
  }
  const std::vector<Run> runs = runs_of(saved, wanted);
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    // Every piece that is not empty has all of a factored moment.
    if (const std::string key(name_of(slot)); storage.is_factored(slot)) {
      if (!runs.empty()) wanted.arrays.at(key).bytes = runs.front().source->arrays.at(key).bytes;
      continue;
    }
    const SlotFormat& format = storage.format(slot);
    const bool copies = !format.scaled || keeps_scales(format, runs, wanted);
    (copies ? copy_slot : rescale_slot)(format, std::string(name_of(slot)), runs, wanted);
  }
}

}  // namespace optbench::optim
