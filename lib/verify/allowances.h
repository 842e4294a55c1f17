// What a recorded job may do on purpose although it is rarely meant, as `--allow` declares it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::verify {

enum class Allowable : uint8_t {
  untrained,
  skips,
  zero_gradients,
  lost_updates,
  clipping,
  edits,
  fresh_state,
  new_settings,
  new_lr,
  discarded_passes,
  gradient_edits,
  unshared,
  unused_settings,
  own_pace,
};

std::string_view name_of(Allowable kind);
std::vector<std::string> allowable_names();
// Whether the kind is declared for the job, and takes no tensors.
bool is_of_whole_job(Allowable kind);

class Allowances {
 public:
  Allowances() = default;
  // Each is KIND[,KIND...] or KIND:TENSORS. Throws InputError, with the choices.
  explicit Allowances(const std::vector<std::string>& declarations);

  // `tensor` is empty for what concerns the whole job.
  bool covers(Allowable kind, const std::string& tensor) const;

 private:
  // A pattern is a glob of a whole name, or of a module that the tensor is in.
  std::vector<std::pair<Allowable, std::string>> patterns_;
};

}  // namespace optbench::verify
