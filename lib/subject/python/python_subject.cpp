#include "lib/subject/python/python_subject.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "lib/core/group_json.h"
#include "lib/step/declared_formats.h"
#include "lib/subject/head_start.h"
#include "lib/subject/python/package_command.h"
#include "lib/subject/python/shared_floats.h"

namespace optbench::subject {
namespace {

constexpr int kProtocol = 5;

constexpr const char* kLauncher =
    "from optbench.peer.keeper import fork_keeper\n"
    "fork_keeper()\n"
    "from optbench.peer.server import serve\n"
    "serve()";

Json groups_of(const std::vector<Hyperparameters>& groups) {
  Json list = Json::array();
  for (const Hyperparameters& group : groups) list.push_back(to_json(group));
  return list;
}

Json asked_formats(const Storage& storage) {
  Json slots = Json::object();
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const SlotFormat& format = storage.format(slot);
    slots[std::string(name_of(slot))] = {{"dtype", format.name()},
                                         {"stochastic", format.rounding == Rounding::stochastic}};
  }
  return slots;
}

// In the shared memory, each tensor has an fp32 array for its gradient and one for each of these.
std::vector<Slot> slots_in(const std::vector<TensorRecord>& tensors) {
  std::vector<Slot> slots;
  std::ranges::copy_if(kSlots, std::back_inserter(slots), [&](Slot slot) {
    return std::ranges::any_of(
        tensors, [&](const TensorRecord& tensor) { return tensor.storage.has(slot); });
  });
  return slots;
}

Json case_of(const std::string& name, const SubjectRequest& request) {
  Json tensors = Json::array();
  for (const TensorRecord& tensor : request.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"group", tensor.frozen ? Json() : Json(tensor.group)},
                       {"grad", traits(tensor.storage.grad).name},
                       {"slots", asked_formats(tensor.storage)}});
  }
  std::vector<Hyperparameters> groups;
  for (const ParamGroup& group : request.recipe.groups) {
    groups.push_back(group.values);
    groups.back().weight_decay *= group.wd_mult;
  }
  Json arrays{"grad"};
  for (const Slot slot : slots_in(request.tensors)) arrays.push_back(name_of(slot));
  const LossScaling& scaling = request.recipe.loss_scaling;
  return {{"call", "open"},
          {"protocol", kProtocol},
          {"subject", name},
          {"tensors", tensors},
          {"arrays", arrays},
          {"groups", groups_of(groups)},
          {"backend", request.backend},
          {"threads", request.threads},
          {"seed", request.seed},
          {"view_offset", request.view_offset},
          {"memory_format", request.memory_format},
          {"is_for_speed", request.is_for_speed},
          {"is_timed", request.is_timed},
          {"head_start_seconds", kHeadStartSeconds},
          {"max_norm", request.recipe.max_norm},
          {"scales_loss", scaling.dynamic || scaling.scale != 1}};
}

void adopt_declaration(const Json& declared, TensorRecord& tensor) {
  tensor.arithmetic.math = dtype_named(declared.at("math"));
  if (declared.contains("scaling")) tensor.arithmetic.scaling = dtype_named(declared["scaling"]);
  tensor.strides = declared.at("strides").get<Shape>();
  const Json& slots = declared.at("storage");
  for (auto entry = slots.begin(); entry != slots.end(); ++entry)
    declare_slot(slot_named(entry.key()), DType::fp32, *entry, tensor);
}

}  // namespace

class Interpreter::Peer final : public Subject {
 public:
  Peer(Interpreter& interpreter, const SubjectRequest& request)
      : interpreter_(interpreter),
        request_(request),
        slots_(slots_in(request.tensors)),
        starts_(starts_of(request.tensors)),
        memory_(starts_.back()),
        has_gradient_(request.tensors.size()) {}

  void open(const std::string& name) {
    try {
      adopt(ask(case_of(name, request_), "while it made the optimizer"));
    } catch (const std::runtime_error&) {
      if (audit_->wrong == 0 || request_.is_timed) throw;
      // The optimizer was built with wrong settings, which may have caused the exception. It is
      // rethrown at the first step, by when a check exists that can report those settings.
      deferred_error_ = std::current_exception();
      description_ = {name, request_.backend, "unknown", "unknown"};
    }
    description_.code = interpreter_.code_;
  }

  SubjectDescription describe() const override { return description_; }

  SettingsAudit settings_audit() const override { return *audit_; }

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override {
    if (request_.is_timed)
      ask({{"call", "show"},
           {"tensor", tensor},
           {"slot", name_of(slot)},
           {"begin", begin},
           {"count", values.size()}},
          "while it showed its state");
    std::copy_n(array(tensor, slot) + begin, values.size(), values.begin());
  }

  void write_weights(size_t tensor, int64_t begin, std::span<const float> values) override {
    std::copy(values.begin(), values.end(), array(tensor, Slot::param) + begin);
  }

  void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) override {
    std::copy(values.begin(), values.end(), array(tensor, std::nullopt) + begin);
    if (begin == 0) has_gradient_[tensor] = 1;
  }

  void start() override {
    if (!deferred_error_) ask({{"call", "start"}}, "while it set the weights");
  }
  void reload(const WeightsOf& /*weights*/) override {
    throw Unsupported("PyTorch's optimizers have no call that reloads masters");
  }
  void set_settings(const StepSettings& settings) override { settings_ = settings; }

  StepReport step(const Closure& closure) override {
    if (deferred_error_) std::rethrow_exception(deferred_error_);
    if (steps_++ == request_.steps / 2 && !request_.is_timed &&
        request_.restart_memory_format != "none")
      ask({{"call", "restart"}, {"memory_format", request_.restart_memory_format}},
          "while it restarted");
    for (size_t tensor = 0; tensor < has_gradient_.size(); ++tensor) {
      const TensorRecord& record = request_.tensors[tensor];
      // write_gradient is never called for an empty tensor, so that always counts as having one.
      const bool stays = request_.recipe.keeps_gradients || element_count(record.shape) == 0;
      has_gradient_[tensor] = stays && !record.frozen ? 1 : 0;
      if (has_gradient_[tensor] != 0)
        std::fill_n(array(tensor, std::nullopt), element_count(record.shape), 0.0F);
    }
    StepReport report;
    report.loss = closure();
    const Json answer = ask({{"call", "step"},
                             {"groups", groups_of(settings_.groups)},
                             {"loss_scale", settings_.loss_scale},
                             {"has_gradient", has_gradient_}},
                            fmt::format("during step {}", steps_));
    report.skipped = answer.at("skipped");
    if (answer.contains("grad_norm"))
      report.grad_norm =
          static_cast<float>(parse_real(answer["grad_norm"].get<std::string>()).value());
    return report;
  }

  std::optional<StepTimes> repeat_step() override {
    if (repeats_++ == 0) memory_.discard();
    const Json answer = ask({{"call", "repeat"}}, "during a timed step");
    StepTimes times{answer.at("seconds"), {}, answer.at("skipped")};
    for (const auto& [phase, seconds] : answer.at("phases").items()) times.add(phase, seconds);
    return times;
  }

  std::optional<MemoryUse> memory_elsewhere() override {
    const Json answer = ask({{"call", "memory"}}, "while it measured its memory");
    return MemoryUse{answer.at("resting"), answer.at("peak")};
  }

  std::unique_ptr<Subject> resumed_copy() const override {
    auto copy = std::make_unique<Peer>(interpreter_, request_);
    copy->steps_ = steps_;
    copy->audit_ = audit_;
    ask({{"call", "copy"}, {"into", copy->memory_.path()}}, "while it saved and loaded its state");
    return copy;
  }

 private:
  int64_t arrays_each() const { return 1 + std::ssize(slots_); }

  std::vector<int64_t> starts_of(const std::vector<TensorRecord>& tensors) const {
    std::vector<int64_t> starts{0};
    for (const TensorRecord& tensor : tensors)
      starts.push_back(starts.back() + arrays_each() * element_count(tensor.shape));
    return starts;
  }

  float* array(size_t tensor, std::optional<Slot> slot) const {
    const int64_t length = (starts_[tensor + 1] - starts_[tensor]) / arrays_each();
    const int64_t position = slot ? 1 + (std::ranges::find(slots_, *slot) - slots_.begin()) : 0;
    if (position == arrays_each()) throw std::logic_error("no tensor of the case has that slot");
    return memory_.data() + starts_[tensor] + position * length;
  }

  void adopt(const Json& opened) {
    description_ = {opened.at("subject"), opened.at("backend"), opened.at("device"),
                    opened.at("isa")};
    for (size_t index = 0; index < request_.tensors.size(); ++index) {
      if (!request_.tensors[index].frozen)
        adopt_declaration(opened.at("tensors").at(index), request_.tensors[index]);
    }
  }

  // Every answer has "settings" and "code", even one that reports an exception.
  void note_settings_and_code(const Json& answer) const {
    const Json& settings = answer.at("settings");
    *audit_ = {settings.at("compared"), settings.at("wrong"),
               settings.at("first").value("reason", ""), settings.at("first").value("cause", "")};
    for (const std::string& place : answer.at("code").get<std::vector<std::string>>())
      interpreter_.code_->emplace(place, stamp_of(place));
  }

  Json ask(Json request, const std::string& doing) const {
    request["memory"] = memory_.path();
    Json answer = parse_json_object(
        interpreter_.child_->ask(to_json_text(request), interpreter_.timeout_, doing),
        "the subject's answer");
    if (request_.is_timed) interpreter_.child_->pause();
    note_settings_and_code(answer);
    if (answer.contains("unsupported")) throw Unsupported(answer["unsupported"].get<std::string>());
    if (!answer.contains("error")) return answer;
    interpreter_.child_.reset();
    throw ResourceError(
        fmt::format("the subject failed {}: {}", doing, answer["error"].get<std::string>()));
  }

  Interpreter& interpreter_;
  SubjectRequest request_;
  std::vector<Slot> slots_;
  std::vector<int64_t> starts_;
  SharedFloats memory_;
  std::vector<uint8_t> has_gradient_;
  SubjectDescription description_;
  StepSettings settings_;
  std::shared_ptr<SettingsAudit> audit_ = std::make_shared<SettingsAudit>();
  std::exception_ptr deferred_error_;
  int64_t steps_ = 0;
  int64_t repeats_ = 0;
};

const std::vector<std::string>& python_subject_names() {
  static const std::vector<std::string> names{
      "torch",          "torch-foreach", "torch-fused",
      "torch-compiled", "torch-mixed",   "torchao-8bit",
      "torchao-fp8",    "torchao-bf16",  "bitsandbytes-8bit",
      "deepspeed-cpu",  "flashoptim",    "te",
      "optimi",         "transformers"};
  return names;
}

std::filesystem::path factory_file(const std::string& subject) {
  const size_t end = subject.rfind(".py:");
  return end == std::string::npos ? "" : subject.substr(0, end + 3);
}

bool is_python_subject(const std::string& subject) {
  const std::vector<std::string>& names = python_subject_names();
  return !factory_file(subject).empty() || std::count(names.begin(), names.end(), subject) > 0;
}

std::string Interpreter::search_paths() const {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  std::filesystem::path found = program_;
  for (const std::string& folder : split(variable("PATH"), ':')) {
    const std::filesystem::path file = std::filesystem::path(folder) / program_;
    if (!found.has_parent_path() && access(file.c_str(), X_OK) == 0) found = file;
  }
  // The subject's file, the program and PYTHONPATH may all be relative to the current folder.
  return fmt::format("{} {} {} {}", found.string(), variable("PYTHONPATH"), variable("PYTHONHOME"),
                     std::filesystem::current_path().string());
}

std::unique_ptr<Subject> Interpreter::make_subject(const std::string& name,
                                                   const SubjectRequest& request) {
  if (!child_ || !child_->is_alive()) {
    child_ = std::make_unique<ChildProcess>(package_command(program_, kLauncher),
                                            "the subject's process");
    code_ = std::make_shared<CodeStamps>();
  }
  auto peer = std::make_unique<Peer>(*this, request);
  peer->open(name);
  return peer;
}

}  // namespace optbench::subject
