#include "lib/step/trace/trace_file.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <set>

#include "lib/comm/mesh.h"
#include "lib/core/errors.h"
#include "lib/core/group_json.h"
#include "lib/core/io/user_json.h"
#include "lib/core/text.h"
#include "lib/step/declared_formats.h"
#include "lib/step/trace/trace_format.h"

namespace optbench::subject {
namespace {

// The keys that draw no warning. Those that only other programs use, and change nothing, come last.
constexpr std::string_view kMetadataKeys =
    "optbench_trace optimizer step groups steps skipped edited grad_scale grad_norm max_norm "
    "loss_scale math storage tensors variants warnings fp8_params producer run_id rank world_size "
    "launch interruptions loaded overflowed clipping unmoved schedule asked asked_by compute "
    "others_sumsq norm_error format";
constexpr std::string_view kGroupKeys =
    "params optimizer lr weight_decay maximize foreach fused capturable differentiable initial_lr "
    "max_lr min_lr param_names why_unknown";
constexpr std::string_view kTensorKeys =
    "shape offset span ranges shard_shape replicas strides grad_sumsq clipped_sumsq math storage "
    "scaling sparse non_finite digests blocks totals trainable listings stepped_elsewhere "
    "sums matrices state";

std::optional<double> sum_at(const Json& entry, const char* key) {
  if (entry.value(key, Json()).is_null()) return std::nullopt;
  const double sum = number_at(entry, key);
  if (sum < 0) throw InputError(fmt::format("its {} must be a sum of squares", key));
  return sum;
}

// A list of whole numbers, or of lists of them.
template <class List>
std::optional<List> list_at(const Json& entry, const char* key) {
  const auto found = entry.find(key);
  if (found == entry.end() || found->is_null()) return std::nullopt;
  const auto is_whole = [](const Json& item) {
    const double value = item.is_number() ? item.get<double>() : 0.5;
    return value == std::floor(value) && std::fabs(value) <= static_cast<double>(kMaxElements);
  };
  const auto is_sound = [&](const Json& item) {
    if constexpr (std::is_same_v<List, Ranges>) {
      return item.is_array() && item.size() == 2 && is_whole(item[0]) && is_whole(item[1]);
    } else {
      return is_whole(item);
    }
  };
  if (!found->is_array() || !std::all_of(found->begin(), found->end(), is_sound))
    throw InputError(fmt::format("its {} must be a list of {}whole numbers", key,
                                 std::is_same_v<List, Ranges> ? "pairs of " : ""));
  return found->get<List>();
}

bool is_kept_by_lines(const SlotSpec& moment, const Extent& extent) {
  return moment.span != SlotSpec::Span::weight && extent.shard().size() >= 2;
}

// A count or columns that are left out are the shape's, and rows are what those two leave.
MatrixLayout matrices_in(const Json& entry, const Shape& shape) {
  if (!entry.is_object()) throw InputError("its matrices must be an object");
  const std::vector<std::string> keys{"count", "rows", "columns", "column_blocks", "row_kinds"};
  for (auto item = entry.begin(); item != entry.end(); ++item) {
    if (std::ranges::count(keys, item.key()) == 0)
      throw InputError(fmt::format("its matrices have the unknown key {}; {}", quote(item.key()),
                                   suggest(item.key(), keys)));
  }
  const auto size_at = [&](const char* key, int64_t fallback) {
    const double size = number_at(entry, key, static_cast<double>(fallback));
    if (!(size >= 0 && size <= static_cast<double>(kMaxElements)) || size != std::floor(size))
      throw InputError(fmt::format("its matrices' {} must be a whole number", key));
    return static_cast<int64_t>(size);
  };
  MatrixLayout layout = matrix_layout_of(shape);
  layout.count = size_at("count", layout.count);
  layout.columns = size_at("columns", layout.columns);
  const int64_t row_of_each = element_count({layout.count, layout.columns});
  layout.rows = size_at("rows", row_of_each == 0 ? 0 : element_count(shape) / row_of_each);
  layout.column_blocks = size_at("column_blocks", 1);
  layout.row_kinds = list_at<Shape>(entry, "row_kinds").value_or(Shape{});
  validate(layout, element_count(shape));
  return layout;
}

}  // namespace

class TraceParser {
 public:
  explicit TraceParser(TraceFile& file)
      : file_(file),
        header_(file.header),
        is_state_(file.path().filename().string().starts_with("state-")) {}

  void parse() {
    try {
      parse_job_facts();
      parse_header();
      parse_groups();
      require_all_used();
    } catch (const InputError& error) {
      throw located(error.what());
    } catch (const Json::exception& error) {
      throw located(cause_of(error));
    }
  }

 private:
  InputError located(std::string_view cause) const {
    return InputError{
        fmt::format("{}: {}: {}", printable(file_.path().string()), place_, printable(cause))};
  }

  bool has(const std::string& key) const { return file_.reader_.metadata().contains(key); }

  std::string word(const std::string& key, const char* fallback = nullptr) {
    place_ = fmt::format("key '{}'", key);
    if (has(key)) return file_.reader_.metadata().at(key);
    if (fallback == nullptr) throw InputError("it is missing");
    return fallback;
  }

  Json structure(const std::string& key, const Json& empty) {
    Json value = parse_user_json(word(key, "null"), "not JSON");
    if (value.is_null()) return empty;
    if (value.type() != empty.type())
      throw InputError(fmt::format("it must be a JSON {}", empty.type_name()));
    return value;
  }

  bool flag(const std::string& key) {
    const std::optional<bool> value = parse_boolean(word(key, "false"));
    if (!value) throw InputError("it must be true or false");
    return *value;
  }

  // What the recorder wrote is the job's fault, and never bad input.
  void refuse_or_blame(const std::string& cause) {
    if (file_.launch == 0) throw InputError(cause);
    file_.impossible.push_back(cause);
  }

  double real(const std::string& key, const char* fallback, bool must_be_finite) {
    const std::optional<double> value = parse_real(word(key, fallback));
    if (value && !(*value < 0) && (!must_be_finite || *value <= std::numeric_limits<float>::max()))
      return *value;
    if (!value || (file_.launch == 0 && key != "grad_norm"))
      throw InputError("it must be a number from 0 to 3.4e38");
    if (!header_.skipped) file_.impossible.push_back(fmt::format("{} is {:g}", key, *value));
    return 1;
  }

  static int64_t whole(std::optional<double> value, int64_t least, int64_t most) {
    if (!value || !(*value >= static_cast<double>(least) && *value <= static_cast<double>(most)) ||
        *value != std::floor(*value))
      throw InputError(fmt::format("it must be a whole number from {} to {}", least, most));
    return static_cast<int64_t>(*value);
  }

  void parse_job_facts() {
    file_.launch = whole(parse_real(word("launch", "0")), 0, kMaxElements);
    file_.interruptions = whole(parse_real(word("interruptions", "0")), 0, kMaxElements);
    file_.is_loaded = flag("loaded");
    file_.has_overflowed = flag("overflowed");
    file_.idle_clipping = idle_clipping_in(structure("clipping", Json::object()));
    for (const Json& setting : structure("asked", Json::array()))
      file_.asked.push_back(asked_setting_in(setting));
    file_.asked_by = word("asked_by", "");
    const Json others = structure("others_sumsq", Json::object());
    file_.others_sumsq = {sum_at(others, "grad_sumsq").value_or(0),
                          sum_at(others, "clipped_sumsq").value_or(0)};
    file_.norm_error = parse_real(word("norm_error", "0")).value_or(NAN);
    if (!std::isfinite(file_.norm_error))
      throw InputError("its norm_error must be a finite number");
    file_.unmoved = unmoved_tensors_in(structure("unmoved", Json::object()));
    const Json schedule = structure("schedule", Json::object());
    if (schedule.contains("lr")) file_.lr = numbers_at(schedule, "lr");
    if (!schedule.value("position", Json()).is_null())
      file_.schedule_position = number_at(schedule, "position");
  }

  void parse_header() {
    if (const std::string version = word("optbench_trace"); version != "1")
      throw InputError(fmt::format("it is {}; the only choice is 1", quote(version)));
    algorithm_ = algorithm_named(word("optimizer"));
    header_.skipped = header_.report.skipped = flag("skipped");
    header_.edited = flag("edited");
    header_.step = whole(parse_real(word("step")), header_.skipped ? 0 : 1, kMaxElements);
    const double scale = real("grad_scale", "1", !header_.skipped);
    header_.grad_scale = header_.skipped ? 1 : static_cast<float>(scale);
    header_.max_norm = real("max_norm", "0", false);
    if (!std::isfinite(header_.max_norm)) header_.max_norm = 0;
    header_.loss_scale = real("loss_scale", "1", true);
    if (header_.loss_scale == 0 && file_.launch == 0) throw InputError("it must not be 0");
    if (has("grad_norm")) {
      const double norm = real("grad_norm", nullptr, false);
      header_.report.grad_norm = norm > std::numeric_limits<float>::max()
                                     ? std::numeric_limits<float>::infinity()
                                     : static_cast<float>(norm);
    }
    file_.guards_overflow = has("grad_norm") || has("loss_scale") || header_.max_norm > 0;
    Variants own;
    for (const Json& name : structure("variants", Json::array())) {
      own.declare(name);
      header_.variants.declare(name);
    }
    file_.declared_variants = own.declared();
    for (const Json& text : structure("warnings", Json::array())) file_.warnings.push_back(text);
    file_.compute = dtype_named(word("compute", "fp32"));
    file_.producer = word("producer", "");
    file_.run_id = word("run_id", "");
    if (has("world_size"))
      file_.world_size =
          static_cast<int>(whole(parse_real(word("world_size")), 1, comm::kMaxRanks));
    if (has("world_size") && header_.rank >= file_.world_size)
      throw InputError(fmt::format("it leaves no room for rank {}", header_.rank));
    if (has("rank") && parse_real(word("rank")) != header_.rank)
      throw InputError(fmt::format("the file's name makes it {}", header_.rank));
  }

  static DType math_named(const std::string& name) {
    if (dtype_named(name) == DType::fp8) throw InputError("math must be fp32, bf16 or fp16");
    return dtype_named(name);
  }

  // A misspelt key would otherwise leave its subject unchecked without a word.
  void note_unknown(const std::string& key, std::string_view known) {
    const size_t at = fmt::format(" {} ", known).find(fmt::format(" {} ", key));
    if (at != std::string::npos && key.find(' ') == std::string::npos) return;
    file_.warnings.push_back(fmt::format("the unknown key {} is ignored", quote(key)));
  }

  Hyperparameters parse_settings(Json group) {
    if (!group.is_object()) throw InputError("each group must be an object");
    const RuleSpec& rule = rule_of(algorithm_named(group.value("optimizer", name_of(algorithm_))));
    std::string known(kGroupKeys);
    std::vector<std::string> required{"params", "lr", "weight_decay"};
    for (const FieldSpec& field : rule.fields) {
      known += " " + field.key;
      if (field.is_required) required.push_back(field.key);
    }
    for (auto entry = group.begin(); entry != group.end(); ++entry)
      note_unknown(entry.key(), known);
    // With no decay, it does not matter whether that is decoupled.
    if (const auto* flag = std::get_if<std::string>(&rule.decoupled_decay);
        flag != nullptr && group.value("weight_decay", Json()) == 0)
      group.emplace(*flag, true);
    for (const std::string& key : required) {
      if (!group.contains(key)) throw InputError(fmt::format("a group has no '{}'", key));
    }
    return possible_settings(std::move(group));
  }

  Hyperparameters possible_settings(Json group) {
    if (const double lr = number_at(group, "lr"); lr < 0) {
      if (lr < kLrRoundedFromZero) file_.impossible.push_back(fmt::format("an lr is {:g}", lr));
      group["lr"] = 0;
    }
    try {
      return hyperparameters_from(group, algorithm_);
    } catch (const InputError& error) {
      refuse_or_blame(error.what());
      return defaults_of(algorithm_named(group.value("optimizer", name_of(algorithm_))));
    }
  }

  void parse_groups() {
    place_ = "its metadata";
    for (const auto& entry : file_.reader_.metadata()) note_unknown(entry.first, kMetadataKeys);
    math_ = math_named(word("math", "fp32"));
    storage_ = structure("storage", Json::object());
    for (auto entry = storage_.begin(); entry != storage_.end(); ++entry) slot_named(entry.key());
    for (const char* key : {"steps", "tensors", "fp8_params"})
      by_name_[key] = structure(key, Json::object());
    word("groups");
    for (const Json& group : structure("groups", Json::array())) {
      place_ = "key 'groups'";
      header_.groups.push_back(parse_settings(group));
      file_.why_unknown.push_back(group.value("why_unknown", "the trace names no rule for it"));
      for (const Json& item : group.at("params")) {
        if (!item.is_string()) throw InputError("'params' must be a list of names");
        const auto& name = item.get_ref<const std::string&>();
        place_ = "parameter " + quote(name);
        if (!file_.positions_.emplace(name, file_.tensors.size()).second)
          throw InputError("it is listed twice in the groups");
        parse_tensor(name, header_.groups.back());
      }
    }
    if (!by_name_["fp8_params"].empty())
      file_.warnings.emplace_back("FP8 parameters were not compared with their masters");
  }

  // Null if the file has none. It must have one of `shapes`, unless that is empty.
  const StoredTensor* array(const std::string& key, const std::vector<Shape>& shapes,
                            bool is_needed) {
    const auto found = file_.reader_.tensors().find(key);
    if (found == file_.reader_.tensors().end()) {
      if (is_needed) throw InputError(fmt::format("tensor {} is missing", quote(key)));
      return nullptr;
    }
    if (!found->second.float_dtype() ||
        (!shapes.empty() && std::ranges::count(shapes, found->second.shape) == 0))
      throw InputError(
          fmt::format("tensor {} must be F32, BF16 or F16, in its parameter's shape", quote(key)));
    used_.insert(&found->second);
    return &found->second;
  }

  void parse_tensor(const std::string& name, const Hyperparameters& rule) {
    const Json entry = by_name_["tensors"].value(name, Json::object());
    if (!entry.is_object()) throw InputError("its entry in 'tensors' must be an object");
    for (auto item = entry.begin(); item != entry.end(); ++item)
      note_unknown(item.key(), kTensorKeys);
    TensorRecord& tensor = file_.tensors.emplace_back();
    TraceTensor& saved = file_.saved.emplace_back();
    tensor.name = name;
    tensor.group = header_.groups.size() - 1;
    tensor.shape = array(state_key("before", Slot::param, name), {}, true)->shape;
    saved.grad = array("grad/" + name, {tensor.shape}, false);
    tensor.frozen = saved.grad == nullptr;
    if (saved.grad != nullptr) tensor.storage.grad = saved.grad->float_dtype().value();
    tensor.arithmetic.math = entry.contains("math") ? math_named(entry["math"]) : math_;
    if (entry.contains("scaling")) tensor.arithmetic.scaling = math_named(entry["scaling"]);
    tensor.arithmetic.sparse = sparse_terms_in(entry);
    saved.whole = whole_tensor_in(entry);
    parse_placement(entry, tensor, saved);
    parse_slots(rule, entry.value("storage", storage_), tensor, saved);
    saved.row_norms = array("row_norms/" + name, {}, false);
    saved.column_norms = array("column_norms/" + name, {}, false);

    const bool updates = saved.grad != nullptr && !header_.skipped;
    const int64_t count =
        by_name_["steps"].contains(name)
            ? whole(parse_number(scalar_text(by_name_["steps"][name])), 0, kMaxElements)
            : header_.step;
    if (updates && count < 1) throw InputError("its step must be at least 1");
    file_.counts.push_back(count);
    // Where a rule does not use the count, that says only whether its state is fresh.
    const Storage& storage = tensor.storage;
    const bool starts =
        !storage.rule().uses_count && saved.before[storage.first_moment()] == nullptr;
    header_.steps.push_back(saved.grad == nullptr ? 0 : (starts ? 1 : std::max<int64_t>(count, 1)));
  }

  void parse_slots(const Hyperparameters& rule, const Json& declared, TensorRecord& tensor,
                   TraceTensor& saved) {
    const Storage needed = storage_of({}, rule).for_shape(tensor.extent->shape());
    const bool updates = saved.grad != nullptr && !header_.skipped;
    tensor.storage.algorithm = rule.algorithm;
    for (const Slot slot : kSlots) {
      const std::vector<SlotSpec>& moments = rule_of(rule).slots;
      if (!is_weight(slot) && std::ranges::count(moments, slot, &SlotSpec::slot) == 0) continue;
      std::vector<Shape> shapes{tensor.shape};
      for (const SlotSpec& moment : moments) {
        if (moment.slot == slot && is_kept_by_lines(moment, *tensor.extent))
          shapes.push_back(moment.shape_for(tensor.extent->shard()));
      }
      saved.before[slot] = array(state_key("before", slot, tensor.name), shapes, false);
      // An optimizer may make its moments and masters only at their first update.
      const bool must_end = needed.has(slot) && (is_weight(slot) || needed.has_known_rule()) &&
                            (saved.before[slot] != nullptr || (updates && slot != Slot::master));
      saved.after[slot] = array(state_key(is_state_ ? "before" : "after", slot, tensor.name),
                                shapes, must_end && file_.launch == 0);
      if (must_end && saved.after[slot] == nullptr)
        refuse_or_blame(fmt::format("the step leaves {} with no {}", tensor.name, name_of(slot)));
      if (!needed.has(slot) || saved.after[slot] == nullptr) continue;
      declare_slot(slot, saved.after[slot]->float_dtype().value(),
                   declared.value(std::string(name_of(slot)), Json::object()), tensor);
    }
    header_.variants.apply_to(tensor.storage);
    if (!by_name_["fp8_params"].contains(tensor.name)) return;
    // Its scales depend on steps that a trace need not have, so the master stands in for it.
    if (!tensor.storage.has(Slot::master)) throw InputError("an FP8 parameter needs a master");
    saved.before[Slot::param] = saved.before[Slot::master];
    saved.after[Slot::param] = saved.after[Slot::master];
    tensor.storage.slots[Slot::param] = std::exchange(tensor.storage.slots[Slot::master], {});
    if (saved.before[Slot::param] == nullptr) throw InputError("its master must exist before");
  }

  void parse_placement(const Json& entry, TensorRecord& tensor, TraceTensor& saved) const {
    const std::optional<Ranges> ranges = list_at<Ranges>(entry, "ranges");
    if (ranges && !entry.contains("shape")) throw InputError("its ranges need a shape");
    const std::optional<Shape> span = list_at<Shape>(entry, "span");
    if (span && span->size() != 2) throw InputError("its span must be a begin and an end");
    tensor.extent = std::make_shared<Extent>(
        list_at<Shape>(entry, "shape").value_or(tensor.shape),
        list_at<Shape>(entry, "offset").value_or(Shape{}),
        ranges || span ? list_at<Shape>(entry, "shard_shape") : tensor.shape, ranges,
        span ? std::optional(Range{span->front(), span->back()}) : std::nullopt);
    if (tensor.extent->saved() != element_count(tensor.shape))
      throw InputError(fmt::format("its ranges hold {}, and its tensors {}", tensor.extent->saved(),
                                   counted(element_count(tensor.shape), "element")));
    if (entry.contains("matrices"))
      tensor.matrices = matrices_in(entry["matrices"], tensor.extent->shape());
    tensor.strides = list_at<Shape>(entry, "strides").value_or(Shape{});
    if (const std::optional<Shape> replicas = list_at<Shape>(entry, "replicas")) {
      std::set<int64_t> ranks(replicas->begin(), replicas->end());
      ranks.insert(header_.rank);
      if (*ranks.begin() < 0 ||
          *ranks.rbegin() >= (has("world_size") ? file_.world_size : comm::kMaxRanks))
        throw InputError("its replicas must be ranks of the world");
      saved.replicas.emplace(ranks.begin(), ranks.end());
    }
    saved.grad_sumsq = sum_at(entry, "grad_sumsq");
    saved.clipped_sumsq = sum_at(entry, "clipped_sumsq");
  }

  // Whatever is in the file and not judged would be a silent pass.
  void require_all_used() {
    for (const auto& [key, tensor] : file_.reader_.tensors()) {
      place_ = "tensor " + quote(key);
      if (!used_.contains(&tensor))
        throw InputError("it is not the gradient or a slot of a parameter that a group lists");
    }
    for (const auto& [key, entries] : by_name_) {
      place_ = fmt::format("key '{}'", key);
      for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
        if (!file_.find(entry.key()))
          throw InputError(fmt::format("no group lists {}", quote(entry.key())));
      }
    }
  }

  TraceFile& file_;
  StepHeader& header_;
  bool is_state_;
  std::string place_;
  Algorithm algorithm_{};
  DType math_{};
  Json storage_;
  std::map<std::string, Json> by_name_;
  std::set<const StoredTensor*> used_;
};

TraceFile::TraceFile(const std::filesystem::path& path, int64_t iteration, int rank,
                     const Variants& variants)
    : reader_(path) {
  header.iteration = iteration;
  header.rank = rank;
  header.variants = variants;
  TraceParser(*this).parse();
}

std::optional<size_t> TraceFile::find(const std::string& name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? std::nullopt : std::optional(found->second);
}

void TraceFile::read(size_t tensor, TraceArray array, int64_t begin,
                     std::span<float> values) const {
  const StoredTensor* stored = saved[tensor].grad;
  if (array.when != TraceArray::When::grad) {
    const auto& slots =
        array.when == TraceArray::When::before ? saved[tensor].before : saved[tensor].after;
    stored = slots[array.slot];
    if (stored == nullptr && array.slot == Slot::master) stored = slots[Slot::param];
  }
  if (stored == nullptr) return std::fill(values.begin(), values.end(), 0.0F);
  const TensorRecord& record = tensors[tensor];
  if (stored->shape == record.shape) return reader_.read_floats(*stored, begin, values);
  // A moment that is kept by rows or columns is shown as a value for each weight, like any other.
  if (values.empty()) return;
  const RuleSpec& rule = record.storage.rule();
  const SlotSpec& moment = rule.slots[rule.position_of(array.slot)];
  std::vector<int64_t> lines(values.size());
  for (int64_t& line : lines)
    line = moment.index_for(record.extent->shard(), record.extent->in_shard(begin++));
  const auto [first, last] = std::ranges::minmax(lines);
  std::vector<float> kept(static_cast<size_t>(last + 1 - first));
  reader_.read_floats(*stored, first, kept);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = kept[static_cast<size_t>(lines[i] - first)];
}

std::vector<float> TraceFile::read_lines(size_t tensor, TraceArray array) const {
  const RuleSpec& rule = tensors[tensor].storage.rule();
  const SlotSpec& moment = rule.slots[rule.position_of(array.slot)];
  const StoredTensor* last = saved[tensor].after[array.slot];
  if (!is_kept_by_lines(moment, extent(tensor)) || last == nullptr ||
      last->shape != moment.shape_for(extent(tensor).shard()))
    return {};
  const StoredTensor* stored =
      array.when == TraceArray::When::before ? saved[tensor].before[array.slot] : last;
  if (stored == nullptr) return std::vector<float>(static_cast<size_t>(element_count(last->shape)));
  return stored->shape == last->shape ? read_all(*stored) : std::vector<float>();
}

std::vector<float> TraceFile::read_all(const StoredTensor& stored) const {
  std::vector<float> values(static_cast<size_t>(element_count(stored.shape)));
  reader_.read_floats(stored, 0, values);
  return values;
}

}  // namespace optbench::subject
