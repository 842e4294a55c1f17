#include "lib/verify/next_step.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "lib/verify/allowances.h"
#include "lib/verify/check_table.h"

namespace optbench::verify {
namespace {

struct KindRemedy {
  Allowable kind;
  std::string_view check;  // empty if the remedy suits every check that has faults of this kind
  std::string_view text;
};

constexpr std::array kKindRemedies = std::to_array<KindRemedy>({
    {Allowable::untrained, "movement",
     "look at which parameters the optimizer is given, and at their lr. Make it after the model "
     "has all its layers, and after any call that replaces parameters."},
    {Allowable::untrained, "state",
     "see whether the job freezes these tensors or never uses them. If it does neither, look at "
     "the code that saves, loads or converts the optimizer's state."},
    {Allowable::skips, "",
     "look at the loss scaler, and at any code that skips step(). If the gradients overflow at "
     "every scale, find the layer where that begins, or train in bf16."},
    {Allowable::zero_gradients, "",
     "the loop's order must be backward(), step(), zero_grad(). Check too that the optimizer holds "
     "the model's own parameters, and that the loss depends on them."},
    {Allowable::lost_updates, "",
     "keep the weights in fp32 and compute under autocast, or use an optimizer with fp32 masters, "
     "Kahan summation or stochastic rounding."},
    {Allowable::clipping, "",
     "clip once for each step, over all of the optimizer's parameters: after the last backward(), "
     "the reduction over ranks and scaler.unscale_(), and before step()."},
    {Allowable::edits, "resume",
     "look for code that writes to the weights or the moments outside step(). A restart must load "
     "the weights that were saved with the optimizer, in the dtype that they had."},
    {Allowable::fresh_state, "",
     "when the job restarts, it must load the optimizer's state_dict from the same checkpoint as "
     "the weights. Look too for code that makes the optimizer anew, or clears its state."},
    {Allowable::new_settings, "resume",
     "compare the optimizer's arguments before and after the restart, and look for code that sets "
     "its param_groups after load_state_dict()."},
    {Allowable::new_lr, "",
     "load both the optimizer's and the scheduler's state_dict, after making the scheduler, and do "
     "not step the scheduler forward again after that."},
    {Allowable::discarded_passes, "",
     "call zero_grad() once for each step(), and not between the backward passes that the step "
     "accumulates."},
    {Allowable::gradient_edits, "",
     "check that zero_grad() runs once after each step(), and look at any code that changes or "
     "reduces .grad between backward() and step()."},
    {Allowable::unshared, "",
     "check that every trained module is inside the DDP or FSDP wrapper, that the forward pass "
     "calls the wrapper, and that a step's last backward pass is outside no_sync()."},
    {Allowable::unused_settings, "",
     "look at where the optimizer is made. One that the job makes itself does not get the "
     "trainer's settings, unless the job passes them on."},
});

// Where a cause offers a flag, as in "; if that is meant, pass --allow edits:fc.weight".
struct FlagOffer {
  size_t begin = 0;
  size_t end = 0;
  std::string_view flag = {};  // with its value; empty if the cause offers none
};

FlagOffer flag_offer_in(std::string_view cause) {
  const size_t begin = cause.rfind("; if that is meant, ");
  const size_t flag = cause.find("--", begin);
  const size_t space = cause.find(' ', flag);
  if (space == std::string_view::npos) return {};
  size_t end = std::min(cause.find_first_of(" ;", space + 1), cause.size());
  if (cause[end - 1] == ',') --end;
  return {begin, end, cause.substr(flag, end - flag)};
}

std::string_view remedy_of_check(std::string_view check, Examined examined) {
  const CheckRemedy& remedy = check_named(check).remedy;
  if (examined == Examined::checkpoint && !remedy.for_checkpoint.empty())
    return remedy.for_checkpoint;
  return examined != Examined::run && !remedy.for_trace.empty() ? remedy.for_trace : remedy.for_run;
}

}  // namespace

NextStep next_step(std::string_view check, std::string_view cause, Examined examined) {
  const std::string_view flag = flag_offer_in(cause).flag;
  const std::string_view without_tensors = flag.substr(0, flag.find(':'));
  const auto* found = std::ranges::find_if(kKindRemedies, [&](const KindRemedy& row) {
    return without_tensors == fmt::format("--allow {}", name_of(row.kind)) &&
           (row.check.empty() || row.check == check);
  });
  return {
      std::string(found == kKindRemedies.end() ? remedy_of_check(check, examined) : found->text),
      std::string(flag)};
}

std::string without_declaration(std::string_view cause) {
  const FlagOffer offer = flag_offer_in(cause);
  return fmt::format("{}{}", cause.substr(0, offer.begin), cause.substr(offer.end));
}

}  // namespace optbench::verify
