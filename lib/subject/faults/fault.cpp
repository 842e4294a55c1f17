#include "lib/subject/faults/fault.h"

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
    std::map<std::string, Fault> by_name;
    for (const std::vector<Fault>& part :
         {arithmetic_faults(), control_faults(), library_faults()}) {
      for (const Fault& fault : part) by_name.emplace(fault.name, fault);
    }
    std::vector<Fault> all;
    all.reserve(by_name.size());
    for (const auto& entry : by_name) all.push_back(entry.second);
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
