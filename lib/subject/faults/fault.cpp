#include "lib/subject/faults/fault.h"

#include <algorithm>

#include "lib/subject/forwarding_backend.h"

namespace optbench::subject {
namespace {

class ChangedLaunches final : public ForwardingBackend {
 public:
  ChangedLaunches(std::shared_ptr<Backend> inner, const LibraryChanges& changes, int rank)
      : ForwardingBackend(std::move(inner)), changes_(changes), rank_(rank) {}

  std::unique_ptr<backend::StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                          std::vector<kernels::CastWork> casts) override {
    for (kernels::TensorWork& work : tensors) changes_.launch(work, rank_);
    return ForwardingBackend::plan(std::move(tensors), std::move(casts));
  }

 private:
  LibraryChanges changes_;
  int rank_;
};

}  // namespace

const std::vector<Fault>& faults() {
  static const std::vector<Fault> table = [] {
    std::vector<Fault> all;
    for (const std::vector<Fault>& part : {arithmetic_faults(), control_faults(), library_faults()})
      all.insert(all.end(), part.begin(), part.end());
    std::ranges::sort(all, {}, &Fault::name);
    return all;
  }();
  return table;
}

std::shared_ptr<backend::Backend> with_changed_launches(std::shared_ptr<backend::Backend> backend,
                                                        const LibraryChanges& changes, int rank) {
  if (changes.launch == nullptr) return backend;
  return std::make_shared<ChangedLaunches>(std::move(backend), changes, rank);
}

}  // namespace optbench::subject
