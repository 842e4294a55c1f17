#include "lib/optim/distributed/reshard.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/kernel_set.h"
#include "kernels/scales.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/state_access.h"
#include "lib/optim/state_arrays.h"
#include "lib/optim/state_layout.h"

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

int64_t covered_by_scale(const SlotFormat& format) {
  return format.block == kPerTensor ? kMaxElements : format.block;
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
  for (const ArraySpec& array : arrays_of(storage, saved.piece.length)) {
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
  const int64_t block = covered_by_scale(format);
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
  const kernels::cpu::KernelSet& host = kernels::cpu::kernel_sets().front();
  const kernels::Codec codec = codec_of(format);
  const int64_t block = covered_by_scale(format);
  std::vector<float> values(static_cast<size_t>(wanted.piece.length));
  for (const Run& run : runs) {
    for (int64_t at = run.from, end = run.from + run.length; at < end;) {
      const int64_t stop = std::min(end, (at / block + 1) * block);
      float scale = 0;
      std::memcpy(
          &scale,
          run.source->arrays.at(key + ".scales").bytes.data() + byte_size(DType::fp32, at / block),
          sizeof scale);
      host.widen(codec, run.source->arrays.at(key).bytes.data() + format.code_bytes(at), stop - at,
                 scale, values.data() + run.to + (at - run.from));
      at = stop;
    }
  }
  for (int64_t at = 0; at < std::ssize(values); at += block) {
    const std::span part(values.data() + at,
                         static_cast<size_t>(std::min(block, std::ssize(values) - at)));
    const kernels::Scale scale = kernels::scale_for(codec, amax_bits(part));
    host.narrow(codec, part.data(), std::ssize(part), scale.encode,
                wanted.arrays.at(key).bytes.data() + format.code_bytes(at));
    std::memcpy(wanted.arrays.at(key + ".scales").bytes.data() + byte_size(DType::fp32, at / block),
                &scale.decode, sizeof scale.decode);
  }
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
  for (const ArraySpec& array : arrays_of(storage, wanted.piece.length)) {
    RawArray& made = wanted.arrays[array.key] = array.make();
    // A delayed FP8 scale and its history are the whole tensor's, so every piece has the same.
    if (array.slot != Slot::param || array.content == ArraySpec::Content::codes ||
        element_count(wanted.shape) == 0)
      continue;
    if (saved.empty())
      throw InputError(fmt::format("no piece of {} was saved", quote(wanted.name)));
    made = saved.front()->arrays.at(array.key);
  }
  const std::vector<Run> runs = runs_of(saved, wanted);
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const SlotFormat& format = storage.format(slot);
    const bool copies = !format.scaled || keeps_scales(format, runs, wanted);
    (copies ? copy_slot : rescale_slot)(format, std::string(name_of(slot)), runs, wanted);
  }
}

}  // namespace optbench::optim
