#include "lib/subject/checkpoint/own_checkpoint.h"

#include <fmt/format.h>

#include "lib/backend/cpu_backend.h"
#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/optim/checkpoint_file.h"
#include "lib/optim/distributed/sharded_files.h"
#include "lib/optim/state_access.h"
#include "lib/optim/state_arrays.h"

namespace optbench::subject {
namespace {

using optim::StoredPiece;

// A checkpoint of one file is read as one with a single piece for each tensor.
std::vector<StoredPiece> whole_pieces(const SafetensorsReader& file,
                                      const optim::Progress& progress) {
  std::vector<StoredPiece> pieces;
  for (const auto& [name, tensor] : progress.tensors) {
    StoredPiece& piece = pieces.emplace_back();
    piece.saved.name = name;
    piece.file = file.path();
    for (const Slot slot : kSlots) {
      for (const char* suffix : {"", ".scales"}) {
        const std::string key = fmt::format("{}{}", name_of(slot), suffix);
        const auto found = file.tensors().find(fmt::format("{}/{}", key, name));
        if (found != file.tensors().end()) piece.arrays.insert({key, found->second});
      }
      // The file keeps no shape but those of its arrays, and a factored moment's is smaller.
      const auto codes = piece.arrays.find(std::string(name_of(slot)));
      if (codes == piece.arrays.end()) continue;
      const Shape& shape = codes->second.shape;
      Shape& whole = piece.saved.shape;
      whole.resize(shape.size());
      std::ranges::transform(whole, shape, whole.begin(), std::ranges::max);
    }
    piece.saved.piece.length = element_count(piece.saved.shape);
  }
  return pieces;
}

// The arrays of a piece are read by its formats, so they must be those that the formats imply.
void require_arrays(const Storage& storage, const Shape& shape, const StoredPiece& piece) {
  for (const optim::ArraySpec& array : optim::arrays_of(storage, shape, piece.saved.piece.length)) {
    const auto found = piece.arrays.find(array.key);
    if (found == piece.arrays.end() && array.slot == Slot::param) continue;
    if (found == piece.arrays.end() || found->second.dtype != array.dtype ||
        found->second.bytes != array.bytes() || piece.saved.shape != shape)
      throw InputError(fmt::format("{} lacks its {} values of {}", quote(piece.saved.name),
                                   array.length, array.key));
  }
}

class OwnCheckpoint final : public Checkpoint {
 public:
  OwnCheckpoint(CheckpointIndex head, const optim::Progress& progress,
                std::vector<StoredPiece> pieces) {
    index_ = std::move(head);
    for (const ParamGroup& group : progress.param_groups) {
      SavedGroup& saved = index_.groups.emplace_back();
      saved.values = group.values;
      saved.values.weight_decay *= group.wd_mult;
      saved.values.lr *= group.lr_mult;
      saved.peak_lr = saved.values.lr;
    }
    // A tensor sits out the steps at which it has no gradient.
    index_.counts.push_back(
        {"the schedule's position", progress.applied_steps, OtherCount::Relation::at_least, {}});
    for (StoredPiece& piece : pieces) {
      if (std::ranges::count(index_.files, piece.file) == 0) index_.files.push_back(piece.file);
      pieces_[piece.saved.name].push_back(std::move(piece));
    }
    for (const auto& [name, tensor] : progress.tensors) {
      if (pieces_.contains(name)) add_tensor(name, tensor, progress);
    }
  }

  std::vector<std::span<const float>> read(std::span<const ArrayRange> ranges) override {
    window_.resize(kWindow);
    std::vector<std::span<const float>> values;
    std::span<float> rest(window_);
    for (const ArrayRange& range : ranges) {
      const std::span<float> into = rest.first(static_cast<size_t>(range.count));
      fill(places_.at(static_cast<size_t>(range.array->id)), range.first, into);
      values.emplace_back(into);
      rest = rest.subspan(into.size());
    }
    return values;
  }

 private:
  struct Place {
    const std::vector<StoredPiece>* pieces;
    Slot slot;
    SlotFormat format;
    bool is_factored;
  };

  void add_tensor(const std::string& name, const optim::Progress::Tensor& saved,
                  const optim::Progress& progress) {
    const std::vector<StoredPiece>& pieces = pieces_.at(name);
    const Shape& shape = pieces.front().saved.shape;
    const Storage storage =
        optim::storage_described(saved.formats, index_.groups.at(saved.group).values.algorithm);
    std::vector<Piece> parts;
    parts.reserve(pieces.size());
    for (const StoredPiece& piece : pieces) {
      require_arrays(storage, shape, piece);
      parts.push_back(piece.saved.piece);
    }
    if (const std::string gap = coverage_error(parts, element_count(shape)); !gap.empty()) {
      index_.missing.push_back(fmt::format("of {}, {}", name, gap));
      return;
    }
    const bool keeps_blocks = std::ranges::all_of(pieces, [](const StoredPiece& piece) {
      return piece.saved.keeps_blocks && piece.saved.piece.elements.first % kCodebookBlock == 0;
    });
    SavedTensor& tensor = index_.tensors.emplace_back(
        SavedTensor{name, true, shape, saved.group, optim::step_of(progress, name), {}});
    for (const Slot slot : kSlots) {
      const auto codes = pieces.front().arrays.find(std::string(name_of(slot)));
      // An FP8 parameter is cast again from its master, and is no part of the optimizer's state.
      if (!storage.has(slot) || codes == pieces.front().arrays.end() ||
          (slot == Slot::param && storage.format(slot).dtype == DType::fp8))
        continue;
      SlotFormat format = storage.format(slot);
      places_.push_back({&pieces, slot, format, storage.is_factored(slot)});
      // Blocks that are not those of the logical tensor are known only to lie within it.
      if (!keeps_blocks) format.block = kPerTensor;
      tensor.arrays.push_back(
          {codes->first, slot,
           places_.back().is_factored ? factored_shape(storage, slot, shape) : shape,
           format.scaled ? DType::fp32 : format.dtype, format, std::ssize(places_) - 1});
    }
  }

  static Shape factored_shape(const Storage& storage, Slot slot, const Shape& shape) {
    return storage.rule().slots[storage.rule().position_of(slot)].shape_for(shape);
  }

  void fill(const Place& place, int64_t first, std::span<float> values) {
    // Every piece has all of a factored moment.
    if (place.is_factored) return decode(place, place.pieces->front(), first, values);
    std::vector<float> held;
    for (const StoredPiece& piece : *place.pieces) {
      const auto& [map, length] = piece.saved.piece;
      const int64_t from = map.count_before(first, length);
      held.resize(static_cast<size_t>(map.count_before(first + std::ssize(values), length) - from));
      if (held.empty()) continue;
      decode(place, piece, from, held);
      map.from(from).for_each_run(std::span(held), [&](int64_t logical, std::span<float> run) {
        std::ranges::copy(run, values.begin() + (logical - first));
      });
    }
  }

  // Elements [first, first + count) of one of a piece's arrays, as they are stored.
  template <class T = std::byte>
  std::vector<T> stored(const StoredPiece& piece, const std::string& key, int64_t first,
                        int64_t count) {
    const StoredTensor& array = piece.arrays.at(key);
    const uint64_t width = element_bytes(array.dtype);
    std::vector<T> items(static_cast<size_t>(count) * width / sizeof(T));
    if (!file_ || file_->path() != piece.file) file_.emplace(piece.file);
    file_->read(array.offset + static_cast<uint64_t>(first) * width,
                std::as_writable_bytes(std::span(items)));
    return items;
  }

  void decode(const Place& place, const StoredPiece& piece, int64_t first,
              std::span<float> values) {
    const std::string key(name_of(place.slot));
    const SlotFormat& format = place.format;
    // The codes are read from the start of a block, so that each block meets its own scale.
    const int64_t block = format.scaled && format.block != kPerTensor ? format.block : 0;
    const int64_t lead = block == 0 ? 0 : first % block;
    const int64_t length = lead + std::ssize(values);
    std::vector<std::byte> codes = stored(piece, key, first - lead, length);
    std::vector<float> scales;
    if (format.scaled)
      scales = stored<float>(piece, key + ".scales", block == 0 ? 0 : first / block,
                             format.scale_count(length));
    std::vector<uint16_t> param;
    if (format.split) param = stored<uint16_t>(piece, "param", first, length);
    const optim::CodedArray array{
        *host_,      optim::codec_of(format), {codes.data(), scales.data()}, length, format.block,
        param.data()};
    array.read(lead, values);
  }

  std::shared_ptr<backend::Backend> host_ = backend::make_cpu_backend({.threads = 1, .isa = ""});
  std::map<std::string, std::vector<StoredPiece>> pieces_;  // by tensor
  std::vector<Place> places_;                               // by the id of an array
  std::optional<InputFile> file_;
  std::vector<float> window_;
};

std::unique_ptr<Checkpoint> open_own_file(CheckpointIndex head) {
  const SafetensorsReader file(head.place);
  const optim::Progress progress = optim::verified_progress(file);
  head.kind = "optbench";
  return std::make_unique<OwnCheckpoint>(std::move(head), progress, whole_pieces(file, progress));
}

std::unique_ptr<Checkpoint> open_own_folder(CheckpointIndex head) {
  optim::ShardedListing listing = optim::list_sharded_checkpoint(head.place);
  head.kind = "optbench, sharded";
  head.ranks = listing.mesh.world();
  head.is_state_sharded = true;
  head.files.push_back(head.place / optim::kShardedManifest);
  for (const std::filesystem::path& file : listing.absent)
    head.missing.push_back(fmt::format("{} lists {}, which is not there", optim::kShardedManifest,
                                       file.filename().string()));
  return std::make_unique<OwnCheckpoint>(std::move(head), listing.progress,
                                         std::move(listing.pieces));
}

}  // namespace

std::unique_ptr<Checkpoint> open_own_checkpoint(const std::filesystem::path& place) {
  CheckpointIndex head;
  head.place = place.filename() == optim::kShardedManifest ? place / ".." : place;
  head.place = head.place.lexically_normal();
  const auto refusal = [&](std::string_view cause) {
    return InputError(fmt::format("cannot read {}: {}", quote(place.string()), cause));
  };
  try {
    if (optim::is_sharded_checkpoint(head.place)) return open_own_folder(std::move(head));
    return optim::is_checkpoint_file(place) ? open_own_file(std::move(head)) : nullptr;
  } catch (const InputError& error) {
    throw refusal(error.what());
  } catch (const Json::exception& error) {
    throw refusal(cause_of(error));
  } catch (const std::out_of_range&) {
    throw refusal("it lacks an array or a group that it lists");
  }
}

}  // namespace optbench::subject
