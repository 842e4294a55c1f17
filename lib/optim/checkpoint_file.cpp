// Saves and loads an Optimizer's whole state as a safetensors file. These are its arrays:
//
//   SLOT/NAME              the codes of parameter NAME, in their own dtype. A remainder master is
//                          I16, a Kahan compensation BF16, and 8-bit codes are U8.
//   SLOT.scales/NAME       the scales of those codes, if they have any
//   param.delayed/NAME     under delayed FP8 scaling, the next scale and then the amax history
//   pending_weights/NAME   reloaded weights that no step has used yet
//
// And these are the keys of its metadata:
//
//   optbench_checkpoint    the format's version, 1
//   param_groups           each group's settings
//   params                 by name, each parameter's `group`, `formats` and `step`
//   common_step            the step of all parameters, if they share one above 0. A null is
//                          accepted, but is never written.
//   applied_steps          the schedule's position
//   seeds                  the stochastic rounding seed of each member of a chain
//   grad_scaler            the state of a dynamic loss scale
//   checksum               XXH3-128 of the other metadata except common_step, and then of each
//                          array's name, dtype, shape and bytes
#include "lib/optim/checkpoint_file.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/optim/optimizer.h"
#include "lib/optim/progress_metadata.h"

namespace optbench::optim {
namespace {

constexpr const char* kVersionKey = "optbench_checkpoint";
constexpr const char* kChecksumKey = "checksum";

// The checksum ignores the arrays' offsets, so that another program may rewrite the container. It
// also skips common_step, which may be null and is checked against the parameters' steps instead.
std::string checksum_of(const Metadata& metadata, const SavedArrays& arrays) {
  Hasher hash;
  const auto add = [&](const std::string& text) {
    hash.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
  };
  for (const auto& [key, value] : metadata) {
    if (key == kChecksumKey || key == kCommonStepKey) continue;
    add(key);
    add(value);
  }
  for (const auto& [name, header] : arrays.headers) {
    add(name);
    add(header.dtype);
    add(to_text(header.shape));
    arrays.for_each_piece(name, [&](size_t, std::span<const std::byte> piece) { hash.add(piece); });
  }
  return hash.hex();
}

SavedArrays arrays_in(const SafetensorsReader& file) {
  return {file.tensors(), [&](const std::string& name, size_t offset, std::span<std::byte> into) {
            file.read_bytes(file.tensors().at(name), offset, into);
          }};
}

}  // namespace

bool is_checkpoint_file(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  const InputFile file(path);
  uint64_t length = 0;
  if (file.size() <= sizeof(length)) return false;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) return false;
  std::string header(std::min(length, file.size() - sizeof(length)), ' ');
  file.read(sizeof(length), std::as_writable_bytes(std::span(header)));
  return header.find(fmt::format("\"{}\"", kVersionKey)) != std::string::npos;
}

Progress verified_progress(const SafetensorsReader& file) {
  const Metadata& metadata = file.metadata();
  if (!metadata.contains(kVersionKey)) throw InputError("it is not an optbench checkpoint");
  if (metadata.at(kVersionKey) != "1")
    throw InputError(fmt::format("it has version {}; this optbench reads version 1",
                                 quote(metadata.at(kVersionKey))));
  if (!metadata.contains(kChecksumKey) ||
      metadata.at(kChecksumKey) != checksum_of(metadata, arrays_in(file))) {
    throw InputError("it is corrupt: its checksum does not match");
  }
  return progress_from(metadata);
}

void Optimizer::save_parameter_state(const std::filesystem::path& path) const {
  engine_->require_saveable();
  const SavedArrays arrays = arrays_to_save(settled());
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, header] : arrays.headers)
    entries.push_back({name, header.dtype, header.shape});
  Metadata metadata;
  try {
    metadata = metadata_of(progress_of(*engine_));
  } catch (const Json::type_error&) {
    throw InputError(
        fmt::format("cannot save {}: a parameter's name is not UTF-8", quote(path.string())));
  }
  metadata[kVersionKey] = "1";
  metadata[kChecksumKey] = checksum_of(metadata, arrays);
  SafetensorsWriter writer(path, entries, metadata);
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    arrays.for_each_piece(entries[entry].name,
                          [&](size_t offset, std::span<const std::byte> piece) {
                            writer.write_bytes(entry, offset, piece);
                          });
  }
  writer.file().replace();
}

void Optimizer::load_parameter_state(const std::filesystem::path& path) {
  const SafetensorsReader file(path);
  const auto refusal = [&](std::string_view cause) {
    return InputError(fmt::format("cannot load {}: {}", quote(path.string()), printable(cause)));
  };
  try {
    restore(settled(), verified_progress(file), arrays_in(file));
  } catch (const InputError& error) {
    throw refusal(error.what());
  } catch (const Json::exception& error) {
    throw refusal(cause_of(error));
  }
}

}  // namespace optbench::optim
