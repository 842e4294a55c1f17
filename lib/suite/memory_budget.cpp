#include "lib/suite/memory_budget.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/subject/library_subject.h"
#include "lib/subject/mirrored_backend.h"

namespace optbench::suite {
namespace {

// Names, descriptors and per-slice sums, generously; and the threads' buffers.
constexpr double kBytesPerTensor = 2048;
constexpr double kBookkeepingPerElement = 1.0 / 32;
constexpr double kFixedBytes = 64 << 20;

bool device_fits(const MemoryNeed& need, const FreeMemory& free) {
  return !free.device || need.subject <= static_cast<double>(*free.device);
}

double host_bytes(const MemoryNeed& need, const FreeMemory& free) {
  return need.harness +
         (free.device ? std::min<double>(need.subject, subject::kMirrorBytes) : need.subject);
}

bool fits(const workload::Model& model, const CaseConfig& config, const FreeMemory& free) {
  const MemoryNeed need = memory_need(model, config);
  return device_fits(need, free) && host_bytes(need, free) <= static_cast<double>(free.host);
}

// 0 if not even one layer fits.
int64_t most_layers(const workload::Model& model, const CaseConfig& config,
                    const FreeMemory& free) {
  int64_t fitting = 0;
  for (int64_t too_many = workload::count_layers(model) + 1; fitting + 1 < too_many;) {
    const int64_t middle = (fitting + too_many) / 2;
    (fits(workload::first_layers(model, middle), config, free) ? fitting : too_many) = middle;
  }
  return fitting;
}

std::string remedies(const Case& test, const FreeMemory& free) {
  std::vector<std::string> options;
  if (const int64_t layers = most_layers(*test.model, test.config, free); layers > 0) {
    options.push_back(fmt::format("--layers {}", layers));
  }
  CaseConfig lean = test.config;
  lean.low_memory = true;
  lean.checks.names.clear();
  std::string flags = "--low-memory true";
  if (storage_of(lean.precision).has_tensor_scale()) {
    lean.precision.state.block = 256;
    flags += " --state-block 256";
  }
  if (!test.config.low_memory && fits(*test.model, lean, free)) {
    options.push_back(flags + " (no fp32 or drift check)");
  } else if (const int64_t layers = most_layers(*test.model, lean, free);
             options.empty() && layers > 0) {
    options.push_back(fmt::format("--layers {} {} (no fp32 or drift check)", layers, flags));
  }
  if (options.empty()) return "choose a smaller --model or narrower formats";
  return fmt::format("it would fit with {}", fmt::join(options, ", or with "));
}

}  // namespace

MemoryNeed memory_need(const workload::Model& model, const CaseConfig& config) {
  const Storage storage = storage_of(config.precision);
  double per_element = kBookkeepingPerElement + verify::bytes_per_element(config.checks, storage);
  for (const Slot slot : kSlots)
    per_element += storage.has(slot) && !config.low_memory ? sizeof(float) : 0;
  MemoryNeed need{0, kFixedBytes};
  for (const workload::TensorSpec& tensor : model.tensors) {
    const int64_t length = element_count(tensor.shape);
    need.subject += static_cast<double>(
        subject::library_subject_bytes(config.precision, length, config.view_offset));
    need.harness += kBytesPerTensor + per_element * static_cast<double>(length);
  }
  return need;
}

void require_memory(const Case& test, const FreeMemory& free) {
  if (fits(*test.model, test.config, free)) return;
  const MemoryNeed need = memory_need(*test.model, test.config);
  const bool on_device = !device_fits(need, free);
  throw ResourceError(fmt::format(
      "this case ({}) needs {} of {} memory and {} is free; {}",
      counted(test.model->elements(), "element"),
      with_byte_unit(on_device ? need.subject : host_bytes(need, free)), on_device ? "GPU" : "host",
      with_byte_unit(static_cast<double>(on_device ? free.device.value_or(0) : free.host)),
      remedies(test, free)));
}

}  // namespace optbench::suite
