// With plain Adam, the optimizer takes 18 bytes for each element and the checks' copies about 36.
// Fewer copies change no check, verdict or digest. They change one figure: once a streamed subject
// has left the reference, each step's error includes those of the steps before it.
#include "lib/run/memory_budget.h"

#include <fmt/format.h>

#include <numeric>

#include "lib/bench/roofline.h"
#include "lib/core/errors.h"
#include "lib/core/host/host.h"
#include "lib/core/text.h"
#include "lib/run/layout_cost.h"
#include "lib/subject/drive/step_gradients.h"
#include "lib/subject/mirrored_backend.h"
#include "lib/suite/case_plan.h"
#include "lib/verify/verifier.h"

namespace optbench::run {
namespace {

using subject::Copies;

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
double whole_tensor_bytes(const suite::CasePlan& plan, const suite::CaseConfig& config,
                          bool is_streamed) {
  const double buffers_of_a_thread = is_streamed ? 32 : 24;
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
  return sizeof(float) * (buffers_of_a_thread * longest * std::min(threads, count) + copies);
}

// The bytes for each element that is stored as `storage` says.
double bytes_of_copies(const suite::CasePlan& plan, const suite::CaseConfig& config,
                       const Storage& storage, Copies copies) {
  if (copies == Copies::none) return 0;
  double bytes = verify::bytes_per_element(config.checks, config.facts(), storage);
  for (const Slot slot : kSlots) bytes += storage.has(slot) ? sizeof(float) : 0;
  if (copies == Copies::state_and_gradients)
    bytes += subject::StepGradients::kept_bytes(plan.recipe, storage);
  return bytes;
}

MemoryNeed memory_need(const workload::Model& model, const suite::CaseConfig& config, int64_t steps,
                       Copies copies) {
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
  double per_element = kBookkeepingPerElement + bytes_of_copies(plan, config, widest, copies);
  // Weights on their way into FP8 parameters, or in a state dict and then pending.
  per_element += config.fp8_param_gather || config.reload == subject::Reload::state_dict
                     ? 2 * sizeof(float)
                     : 0;
  need.harness += per_element * static_cast<double>(model.elements()) / config.mesh.world();
  need.harness += whole_tensor_bytes(plan, config, copies == Copies::none);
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
          Copies copies, const FreeMemory& free) {
  try {
    const MemoryNeed need = memory_need(model, config, steps, copies);
    return device_fits(need, free) && host_bytes(need, free) <= static_cast<double>(free.host);
  } catch (const InputError&) {
    return false;  // such as a trimmed model whose tensors are all frozen
  }
}

// 0 if not even one layer fits.
int64_t most_layers(const workload::Model& model, const suite::CaseConfig& config, int64_t steps,
                    Copies copies, const FreeMemory& free) {
  // The stages must divide them.
  const int64_t unit = std::lcm(config.mesh.pp, config.reshard_to.value_or(config.mesh).pp);
  int64_t fitting = 0;
  for (int64_t too_many = workload::count_layers(model) / unit + 1; fitting + 1 < too_many;) {
    const int64_t middle = (fitting + too_many) / 2;
    (fits(workload::first_layers(model, middle * unit), config, steps, copies, free) ? fitting
                                                                                     : too_many) =
        middle;
  }
  return fitting * unit;
}

// Empty if the case can be streamed, which is so wherever --low-memory would be accepted.
std::string why_not_streamed(const suite::Case& test) {
  if (!test.config.tests_library() || test.make_gradients)
    return "the reference can replay only optbench's own steps, on its own gradients";
  suite::AxisValues values = test.values;
  values["low_memory"] = "true";
  values["checks"] = "all";
  try {
    suite::plan_case(suite::config_of(values), *test.model, test.steps);
    return "";
  } catch (const InputError& error) {
    return error.what();
  }
}

std::string refusal_for_memory(const suite::Case& test, Copies fewest, const FreeMemory& free) {
  const MemoryNeed need = memory_need(*test.model, test.config, test.steps, fewest);
  const bool on_device = !device_fits(need, free);
  std::string text = fmt::format(
      "this case ({}) needs {} of {} memory and {} is free; ",
      counted(test.model->elements(), "element"),
      with_byte_unit(on_device ? device_bytes(need, free) : host_bytes(need, free)),
      on_device ? "GPU" : "host",
      with_byte_unit(static_cast<double>(on_device ? free.device.value_or(0) : free.host)));
  suite::CaseConfig unresumed = test.config;
  unresumed.checkpoint = suite::CheckpointKind::none;
  if (fits(*test.model, unresumed, test.steps, fewest, free))
    return text + "it would fit with --checkpoint none, which leaves out the check of resume";
  if (!on_device && fewest != Copies::none) {
    text += fmt::format("it cannot be streamed, since {}; ", why_not_streamed(test));
  } else if (!free.device) {
    text +=
        fmt::format("the checks can be streamed, but the optimizer itself takes {}; ",
                    with_byte_unit(memory_need(*test.model, unresumed, test.steps, fewest).subject *
                                   free.ranks_on_host));
  }
  const int64_t layers = most_layers(*test.model, test.config, test.steps, fewest, free);
  return text + (layers > 0 ? fmt::format("it would fit with --layers {}", layers)
                            : "choose a smaller --model or narrower formats");
}

}  // namespace

bool has_room_to_time(const suite::Case& test, FreeMemory free) {
  // Another subject may keep a second copy of its gradients, and its state passes through five
  // shared arrays. An interpreter with PyTorch takes half a GiB.
  const uint64_t extra = (uint64_t{1} << 29) + 24 * static_cast<uint64_t>(test.model->elements());
  const auto take = [](uint64_t& from, uint64_t bytes) { from -= std::min(from, bytes); };
  take(free.device ? *free.device : free.host, 2 * bench::kRooflineBytes);
  if (!test.config.tests_library()) take(free.host, extra);
  return fits(*test.model, test.config, test.steps,
              test.config.low_memory ? Copies::none : Copies::state, free);
}

Copies copies_that_fit(const suite::Case& test, const FreeMemory& free) {
  const auto has_room = [&](Copies copies) {
    return fits(*test.model, test.config, test.steps, copies, free);
  };
  if (!test.config.low_memory) {
    if (has_room(Copies::state_and_gradients)) return Copies::state_and_gradients;
    if (has_room(Copies::state)) return Copies::state;
    if (!why_not_streamed(test).empty())
      throw ResourceError(refusal_for_memory(test, Copies::state, free));
  }
  if (!has_room(Copies::none)) throw ResourceError(refusal_for_memory(test, Copies::none, free));
  return Copies::none;
}

}  // namespace optbench::run
