#include "lib/run/memory_budget.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "lib/bench/roofline.h"
#include "lib/core/errors.h"
#include "lib/core/host/host.h"
#include "lib/core/text.h"
#include "lib/run/layout_cost.h"
#include "lib/subject/mirrored_backend.h"
#include "lib/suite/case_plan.h"
#include "lib/verify/verifier.h"

namespace optbench::run {
namespace {

// Names, descriptors and per-slice sums, generously; and the threads' buffers.
constexpr double kBytesPerTensor = 2048;
constexpr double kBookkeepingPerElement = 1.0 / 32;
constexpr double kFixedBytes = 64 << 20;

// Of one rank, if the case has several.
struct MemoryNeed {
  double subject = 0;  // parameters, gradients and state, on the back end
  double harness = 0;  // always on the host
};

double peak_of(const LayoutCost& cost) {
  return static_cast<double>(cost.ranks[cost.fullest_rank()].peak());
}

// The copy, and the saved state on its way: as read, and as put together.
void add_resume(const suite::CasePlan& plan, const suite::CaseConfig& config, MemoryNeed& need) {
  const double copy =
      plan.resharded ? peak_of(cost_of_layout(plan, *plan.resharded)) : need.subject;
  if (config.has_ranks()) {
    need.harness += need.subject + copy;
  } else if (!plan.library.resumes_from_file) {
    need.harness += need.subject;
  }
  need.subject += copy;
}

// The checks take all of a tensor at once where its rule reaches beyond the element. Each thread
// then has buffers for the longest, and over tp a rank has joined copies of those that it judges.
double whole_tensor_bytes(const suite::CasePlan& plan, const suite::CaseConfig& config) {
  constexpr double kBuffersOfAThread = 24;
  constexpr double kArraysOfACopy = 4;
  double longest = 0;
  double all = 0;
  int count = 0;
  for (const subject::TensorRecord& tensor : plan.tensors) {
    if (tensor.storage.rule().reach == Reach::element) continue;
    const auto length = static_cast<double>(element_count(tensor.shape));
    longest = std::max(longest, length);
    all += length;
    ++count;
  }
  const int threads =
      config.threads > 0 ? config.threads : std::max(1, usable_cores() / config.ranks());
  const double copies = config.mesh.tp > 1 ? kArraysOfACopy * all / config.mesh.world() : 0;
  return sizeof(float) * (kBuffersOfAThread * longest * std::min(threads, count) + copies);
}

MemoryNeed memory_need(const workload::Model& model, const suite::CaseConfig& config,
                       int64_t steps) {
  const suite::CasePlan plan = suite::plan_case(config, model, steps);
  Storage widest = config.usual_storage();
  MemoryNeed need{peak_of(cost_of_case(plan)), kFixedBytes};
  // The buffers for transfers are no larger than the model.
  if (config.has_ranks()) need.harness = std::min(2 * kFixedBytes, kFixedBytes / 16 + need.subject);
  for (const subject::TensorRecord& tensor : plan.tensors) {
    need.harness += kBytesPerTensor;
    for (const Slot slot : kSlots) {
      if (!widest.has(slot)) widest.slots[slot] = tensor.storage.slots[slot];
    }
  }
  double per_element =
      kBookkeepingPerElement + verify::bytes_per_element(config.checks, config.facts(), widest);
  for (const Slot slot : kSlots)
    per_element += widest.has(slot) && !config.low_memory ? sizeof(float) : 0;
  // Weights on their way into FP8 parameters, or in a state dict and then pending.
  per_element += config.fp8_param_gather || config.reload == subject::Reload::state_dict
                     ? 2 * sizeof(float)
                     : 0;
  need.harness += per_element * static_cast<double>(model.elements()) / config.mesh.world();
  need.harness += whole_tensor_bytes(plan, config);
  if (plan.recipe.resumes) add_resume(plan, config, need);
  return need;
}

double device_bytes(const MemoryNeed& need, const FreeMemory& free) {
  return need.subject * free.ranks_on_device;
}

bool device_fits(const MemoryNeed& need, const FreeMemory& free) {
  return !free.device || device_bytes(need, free) <= static_cast<double>(*free.device);
}

double host_bytes(const MemoryNeed& need, const FreeMemory& free) {
  return free.ranks_on_host *
         (need.harness +
          (free.device ? std::min<double>(need.subject, subject::kMirrorBytes) : need.subject));
}

bool fits(const workload::Model& model, const suite::CaseConfig& config, int64_t steps,
          const FreeMemory& free) {
  try {
    const MemoryNeed need = memory_need(model, config, steps);
    return device_fits(need, free) && host_bytes(need, free) <= static_cast<double>(free.host);
  } catch (const InputError&) {
    return false;  // such as a trimmed model whose tensors are all frozen
  }
}

// 0 if not even one layer fits.
int64_t most_layers(const workload::Model& model, const suite::CaseConfig& config, int64_t steps,
                    const FreeMemory& free) {
  // The stages must divide them.
  const int64_t unit = std::lcm(config.mesh.pp, config.reshard_to.value_or(config.mesh).pp);
  int64_t fitting = 0;
  for (int64_t too_many = workload::count_layers(model) / unit + 1; fitting + 1 < too_many;) {
    const int64_t middle = (fitting + too_many) / 2;
    (fits(workload::first_layers(model, middle * unit), config, steps, free) ? fitting : too_many) =
        middle;
  }
  return fitting * unit;
}

std::string remedies(const suite::Case& test, const FreeMemory& free) {
  std::vector<std::string> options;
  if (const int64_t layers = most_layers(*test.model, test.config, test.steps, free); layers > 0) {
    options.push_back(fmt::format("--layers {}", layers));
  }
  suite::CaseConfig lean = test.config;
  lean.low_memory = true;
  lean.checks.names.clear();
  std::string flags = "--low-memory true";
  if (std::ranges::any_of(lean.storages(), &Storage::has_tensor_scale)) {
    lean.precision.state.block = 256;
    flags += " --state-block 256";
  }
  const bool replayable = !lean.fp8_param_gather && lean.reload != subject::Reload::state_dict;
  if (replayable && !test.config.low_memory && fits(*test.model, lean, test.steps, free)) {
    options.push_back(flags + " (no fp32 check)");
  } else if (const int64_t layers = most_layers(*test.model, lean, test.steps, free);
             replayable && options.empty() && layers > 0) {
    options.push_back(fmt::format("--layers {} {} (no fp32 check)", layers, flags));
  }
  if (options.empty()) return "choose a smaller --model or narrower formats";
  return fmt::format("it would fit with {}", fmt::join(options, ", or with "));
}

}  // namespace

bool has_room_to_time(const suite::Case& test, FreeMemory free) {
  // Another subject may keep a second copy of its gradients, and its state passes through five
  // shared arrays. An interpreter with PyTorch takes half a GiB.
  const uint64_t extra = (uint64_t{1} << 29) + 24 * static_cast<uint64_t>(test.model->elements());
  const auto take = [](uint64_t& from, uint64_t bytes) { from -= std::min(from, bytes); };
  take(free.device ? *free.device : free.host, 2 * bench::kRooflineBytes);
  if (!test.config.tests_library()) take(free.host, extra);
  return fits(*test.model, test.config, test.steps, free);
}

void require_memory(const suite::Case& test, const FreeMemory& free) {
  if (fits(*test.model, test.config, test.steps, free)) return;
  const MemoryNeed need = memory_need(*test.model, test.config, test.steps);
  const bool on_device = !device_fits(need, free);
  throw ResourceError(fmt::format(
      "this case ({}) needs {} of {} memory and {} is free; {}",
      counted(test.model->elements(), "element"),
      with_byte_unit(on_device ? device_bytes(need, free) : host_bytes(need, free)),
      on_device ? "GPU" : "host",
      with_byte_unit(static_cast<double>(on_device ? free.device.value_or(0) : free.host)),
      remedies(test, free)));
}

}  // namespace optbench::run
