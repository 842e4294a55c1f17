#include "lib/optim/saved_state.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/state_arrays.h"

namespace optbench::optim {
namespace {

constexpr const char* kPendingWeights = "pending_weights/";
constexpr int64_t kMaxCount = int64_t{1} << 53;

// One array of an optimizer, in its back end's memory or on the host.
struct Region {
  std::string dtype;
  Shape shape;
  void* data = nullptr;
  bool on_host = false;

  size_t bytes() const { return element_bytes(dtype) * static_cast<size_t>(element_count(shape)); }
  std::byte* at(size_t offset) const { return static_cast<std::byte*>(data) + offset; }
};

std::string describe(const Storage& storage) {
  std::vector<std::string> parts;
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const SlotFormat& format = storage.format(slot);
    std::string part = fmt::format("{} {}", name_of(slot), format.name());
    if (format.scaled)
      part += format.block == kPerTensor ? " per tensor" : fmt::format(" per {}", format.block);
    if (slot == Slot::param && storage.has_fp8_param())
      part += fmt::format(" ({})", storage.fp8.describe());
    parts.push_back(part);
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

// A parameter is saved only if it has a master: it is then cast from the master, or half of it.
void add_regions(const ManagedTensor& tensor, std::map<std::string, Region>& regions) {
  const Parameter& parameter = tensor.parameter;
  for (const ArraySpec& array :
       arrays_of(tensor.storage, tensor.logical_shape(), tensor.work.length)) {
    const bool is_codes = array.content == ArraySpec::Content::codes;
    const bool saves_param = is_codes ? tensor.storage.has(Slot::master) : tensor.cast.has_value();
    if (array.slot == Slot::param && !saves_param) continue;
    Shape shape = is_codes ? parameter.shape : Shape{array.length};
    if (const RuleSpec& rule = tensor.storage.rule();
        array.length > 0 && tensor.storage.is_factored(array.slot))
      shape = rule.slots[rule.position_of(array.slot)].shape_for(tensor.logical_shape());
    regions[array.key + "/" + parameter.name] = {array.dtype, shape, address_of(tensor, array)};
  }
  if (!tensor.cast) return;
  // Loading does not cast again, so the FP8 scales are saved under every recipe, as a matrix.
  const Fp8Recipe& recipe = tensor.storage.fp8;
  regions["param.scales/" + parameter.name] = {recipe.scaling == Fp8Scaling::mxfp8 ? "U8" : "F32",
                                               recipe.scale_shape(tensor.cast_shape()),
                                               parameter.fp8_scales};
}

void require_count(std::string_view name, int64_t count) {
  if (count < 0 || count > kMaxCount)
    throw InputError(fmt::format("{} is {}, which is no count", name, count));
}

void require_same_groups(const Engine& engine, const Progress& saved) {
  if (saved.seeds.size() != engine.members.size()) {
    throw InputError(fmt::format("it is of a chain of {}, and this one has {}", saved.seeds.size(),
                                 counted(std::ssize(engine.members), "member")));
  }
  if (saved.param_groups.size() != engine.groups.size()) {
    throw InputError(fmt::format("it has {}, and the optimizer {}",
                                 counted(std::ssize(saved.param_groups), "group"),
                                 engine.groups.size()));
  }
  for (size_t index = 0; index < engine.groups.size(); ++index) {
    validate(saved.param_groups[index]);
    if (!keep_the_same_state(saved.param_groups[index].values, engine.groups[index]->values)) {
      throw InputError(
          fmt::format("group {} has another algorithm, or keeps other moments", index));
    }
  }
}

void require_same_scaler(const Engine& engine, const Progress& saved) {
  if (saved.grad_scaler.has_value() != engine.options.loss_scaling.dynamic) {
    throw InputError(fmt::format("its loss scale is {}dynamic, unlike the optimizer's",
                                 saved.grad_scaler ? "" : "not "));
  }
  if (!saved.grad_scaler) return;
  validate(LossScaling{saved.grad_scaler->scale});
  require_count("growth_tracker", saved.grad_scaler->growth_tracker);
  require_count("hysteresis_tracker",
                std::abs(std::max(saved.grad_scaler->hysteresis_tracker, -INT64_MAX)));
}

void require_same_tensors(const Engine& engine, const Progress& saved) {
  const Progress own = progress_of(engine);
  for (const auto& [name, tensor] : own.tensors) {
    const auto found = saved.tensors.find(name);
    if (found == saved.tensors.end())
      throw InputError(fmt::format("it lacks parameter {}", quote(name)));
    if (found->second.formats != tensor.formats) {
      throw InputError(fmt::format("parameter {} was saved as {}, and is now {}", quote(name),
                                   quote(found->second.formats), quote(tensor.formats)));
    }
    if (found->second.group != tensor.group)
      throw InputError(fmt::format("parameter {} was in group {}, and is now in {}", quote(name),
                                   found->second.group, tensor.group));
    step_of(saved, name);
  }
  for (const auto& entry : saved.tensors) {
    if (!own.tensors.contains(entry.first))
      throw InputError(fmt::format("the optimizer lacks its parameter {}", quote(entry.first)));
  }
}

void require_same_arrays(const std::map<std::string, Region>& regions, const SavedArrays& arrays) {
  for (const auto& [name, region] : regions) {
    const auto found = arrays.headers.find(name);
    if (found == arrays.headers.end())
      throw InputError(fmt::format("it lacks array {}", quote(name)));
    const StoredTensor& saved = found->second;
    if (saved.dtype != region.dtype || saved.shape != region.shape ||
        saved.bytes != region.bytes()) {
      throw InputError(fmt::format("array {} is {} {} in {} bytes, and should be {} {}",
                                   quote(name), to_text(saved.shape), printable(saved.dtype),
                                   saved.bytes, to_text(region.shape), region.dtype));
    }
  }
  for (const auto& entry : arrays.headers) {
    if (!regions.contains(entry.first))
      throw InputError(fmt::format("array {} belongs to no parameter", quote(entry.first)));
  }
}

}  // namespace

int64_t step_of(const Progress& saved, const std::string& name) {
  const std::optional<int64_t> own = saved.tensors.at(name).step;
  if (!own && !saved.common_step)
    throw InputError(
        fmt::format("parameter {} has no step, and there is no common_step", quote(name)));
  if (own && saved.common_step && own != saved.common_step)
    throw InputError(fmt::format("the step of {} is not the common_step", quote(name)));
  const int64_t step = own.value_or(saved.common_step.value_or(0));
  require_count("a parameter's step", step);
  return step;
}

Storage storage_described(const std::string& formats, Algorithm algorithm) {
  Storage storage;
  storage.algorithm = algorithm;
  for (const std::string& part : split(formats, ',')) {
    const std::vector<std::string> words = split(part, ' ');
    const auto* slot =
        std::ranges::find(kSlots, words.at(0), [](Slot one) { return name_of(one); });
    // The words on an FP8 parameter's recipe have commas of their own.
    if (slot == kSlots.end()) continue;
    SlotFormat& format = storage.slots[*slot].emplace();
    for (const DType dtype :
         {DType::bf16, DType::fp16, DType::fp8, DType::codebook, DType::kahan}) {
      if (words.at(1) == traits(dtype).name) format.dtype = dtype;
    }
    format.split = words.at(1) == "remainder" || format.dtype == DType::kahan;
    format.scaled = words.size() > 3 && words[2] == "per";
    if (format.scaled && words[3] != "tensor")
      format.block = static_cast<int>(
          std::clamp<uint64_t>(parse_unsigned(words[3]).value_or(0), 1, kCodebookBlock));
    if (format.dtype == DType::codebook)
      format.codebook =
          dynamic_codebook(storage.rule().slots[storage.rule().position_of(*slot)].order == 1);
  }
  return storage;
}

void SavedArrays::for_each_piece(
    const std::string& name,
    const std::function<void(size_t, std::span<const std::byte>)>& visit) const {
  const size_t bytes = headers.at(name).bytes;
  std::vector<std::byte> piece;
  for (size_t offset = 0; offset < bytes; offset += piece.size()) {
    piece.resize(std::min<size_t>(bytes - offset, 1 << 20));
    read(name, offset, piece);
    visit(offset, piece);
  }
}

SavedArrays arrays_to_save(const Engine& engine) {
  std::map<std::string, Region> regions;
  for (ManagedTensor* tensor : engine.tensors) {
    add_regions(*tensor, regions);
    if (tensor->pending_weights.empty()) continue;
    regions[kPendingWeights + tensor->parameter.name] = {"F32", tensor->parameter.shape,
                                                         tensor->pending_weights.data(), true};
  }
  SavedArrays arrays;
  for (const auto& [name, region] : regions)
    arrays.headers[name] = {region.dtype, region.shape, 0, region.bytes()};
  arrays.read = [&engine, regions](const std::string& name, size_t offset,
                                   std::span<std::byte> into) {
    const Region& region = regions.at(name);
    if (!region.on_host)
      return engine.backend().download(region.at(offset), into.size(), into.data());
    std::copy_n(region.at(offset), into.size(), into.begin());
  };
  return arrays;
}

Progress progress_of(const Engine& engine) {
  Progress progress;
  for (const ParamGroup* group : engine.groups) progress.param_groups.push_back(*group);
  for (const std::shared_ptr<Member>& member : engine.members)
    progress.seeds.push_back(member->seed);
  const int64_t first_step = engine.tensors.empty() ? 0 : engine.tensors.front()->steps;
  if (first_step > 0) progress.common_step = first_step;
  for (size_t index = 0; index < engine.tensors.size(); ++index) {
    const ManagedTensor& tensor = *engine.tensors[index];
    progress.tensors[tensor.parameter.name] = {engine.group_of[index], describe(tensor.storage),
                                               tensor.steps};
    if (tensor.steps != first_step) progress.common_step.reset();
  }
  progress.applied_steps = engine.applied_steps;
  if (engine.options.loss_scaling.dynamic) progress.grad_scaler = engine.scaler;
  return progress;
}

void require_fitting(const Engine& engine, const Progress& progress) {
  require_same_groups(engine, progress);
  require_same_scaler(engine, progress);
  require_same_tensors(engine, progress);
  require_count("applied_steps", progress.applied_steps);
}

void restore(Engine& engine, const Progress& progress, const SavedArrays& arrays) {
  require_fitting(engine, progress);
  std::map<std::string, Region> regions;
  std::vector<std::vector<float>> pending(engine.tensors.size());
  for (size_t index = 0; index < engine.tensors.size(); ++index) {
    const ManagedTensor& tensor = *engine.tensors[index];
    add_regions(tensor, regions);
    const std::string name = kPendingWeights + tensor.parameter.name;
    if (!arrays.headers.contains(name)) continue;
    pending[index].resize(static_cast<size_t>(tensor.work.length));
    regions[name] = {"F32", tensor.parameter.shape, pending[index].data(), true};
  }
  require_same_arrays(regions, arrays);

  for (const auto& entry : regions) {
    const Region& region = entry.second;
    arrays.for_each_piece(entry.first, [&](size_t offset, std::span<const std::byte> piece) {
      if (!region.on_host)
        return engine.backend().upload(piece.data(), piece.size(), region.at(offset));
      std::copy(piece.begin(), piece.end(), region.at(offset));
    });
  }
  for (size_t index = 0; index < engine.tensors.size(); ++index)
    engine.tensors[index]->pending_weights = std::move(pending[index]);
  adopt_progress(engine, progress);
}

void adopt_progress(Engine& engine, const Progress& progress) {
  for (ManagedTensor* tensor : engine.tensors)
    tensor->steps = step_of(progress, tensor->parameter.name);
  for (size_t index = 0; index < engine.groups.size(); ++index)
    *engine.groups[index] = progress.param_groups[index];
  for (size_t index = 0; index < engine.members.size(); ++index)
    engine.members[index]->seed = progress.seeds[index];
  for (const std::shared_ptr<Member>& member : engine.members) member->progress_owner = nullptr;
  engine.applied_steps = progress.applied_steps;
  engine.scaler = progress.grad_scaler.value_or(engine.scaler);
}

}  // namespace optbench::optim
