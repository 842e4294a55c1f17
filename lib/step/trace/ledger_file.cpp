#include "lib/step/trace/ledger_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "lib/comm/mesh.h"
#include "lib/core/errors.h"
#include "lib/core/io/safetensors.h"
#include "lib/core/text.h"
#include "lib/step/declared_formats.h"

namespace optbench::subject {
namespace {

constexpr int64_t kMostPasses = 1 << 16;

class LedgerParser {
 public:
  explicit LedgerParser(const SafetensorsReader& reader) : reader_(reader) {}

  void parse(LedgerFile& file) {
    if (text("optbench_passes") != "1")
      throw InputError("it is not version 1 of the recorder's backward passes");
    file.unseen = text("unseen");
    for (const Json& factor : structure("loss_factors", Json::array())) {
      file.loss_factors.emplace_back();
      if (factor.is_number()) file.loss_factors.back() = factor.get<double>();
    }
    passes_ = std::ssize(file.loss_factors);
    if (passes_ > kMostPasses) throw InputError("it has too many passes");
    file.handovers = counts_in(structure("handovers", Json::array()), passes_);
    file.shared = counts_in(structure("shared", Json::array()), passes_);
    const Json scaling = structure("scaling", Json::object());
    file.loss_scale = number_at(scaling, "loss_scale", 1);
    file.next_loss_scale = number_at(scaling, "next_loss_scale", file.loss_scale);
    if (scaling.contains("factor")) file.factor = number_at(scaling, "factor");
    if (scaling.contains("max_value")) file.max_value = asked_setting_in(scaling["max_value"]);
    const Json entries = structure("tensors", Json::object());
    for (auto entry = entries.begin(); entry != entries.end(); ++entry)
      file.tensors[entry.key()] = entry_of(entry.key(), *entry);
    if (arrays_ != reader_.tensors().size())
      throw InputError("it has an array that is of no tensor in 'tensors'");
  }

 private:
  std::string text(const std::string& key) const {
    const auto found = reader_.metadata().find(key);
    return found == reader_.metadata().end() ? "" : found->second;
  }

  Json structure(const std::string& key, const Json& empty) const {
    Json value = text(key).empty() ? empty : parse_json(text(key), fmt::format("key '{}'", key));
    if (value.type() != empty.type())
      throw InputError(fmt::format("key '{}' must be a JSON {}", key, empty.type_name()));
    return value;
  }

  static std::vector<int64_t> counts_in(const Json& list, int64_t most) {
    std::vector<int64_t> counts;
    for (const Json& item : list) counts.push_back(count_at({{"item", item}}, "item", {}, most));
    return counts;
  }

  // The rows of a matrix, or a vector as one row. None if the file has no such array.
  std::vector<Probes> rows(const std::string& key, size_t axes) {
    const auto found = reader_.tensors().find(key);
    if (found == reader_.tensors().end()) return {};
    const Shape& shape = found->second.shape;
    if (found->second.float_dtype() != DType::fp32 || shape.size() != axes)
      throw InputError(fmt::format("{} must be F32, with {} axes", quote(key), axes));
    ++arrays_;
    if (element_count(shape) == 0) return {};
    std::vector<Probes> all(axes == 1 ? 1 : static_cast<size_t>(shape.front()),
                            Probes(static_cast<size_t>(shape.back())));
    for (size_t row = 0; row < all.size(); ++row)
      reader_.read_floats(found->second, static_cast<int64_t>(row) * shape.back(), all[row]);
    return all;
  }

  Probes vector(const std::string& key) {
    std::vector<Probes> all = rows(key, 1);
    return all.empty() ? Probes{} : std::move(all.front());
  }

  static DType dtype_at(const Json& entry, const char* key) {
    const DType dtype = dtype_named(entry.value(key, "fp32"));
    if (traits(dtype).needs_scale) throw InputError(fmt::format("{} has 16 or 32 bits", key));
    return dtype;
  }

  LedgerEntry entry_of(const std::string& name, const Json& entry) {
    LedgerEntry tensor;
    tensor.shape = counts_in(entry.at("shape"), kMaxElements);
    tensor.rows = rows("passes/" + name, 2);
    tensor.passes.resize(tensor.rows.size());
    std::iota(tensor.passes.begin(), tensor.passes.end(), 0);
    if (entry.contains("passes") && !tensor.rows.empty())
      tensor.passes = counts_in(entry["passes"], passes_);
    if (tensor.passes.size() != tensor.rows.size() ||
        std::ranges::any_of(tensor.passes, [&](int64_t pass) { return pass >= passes_; }))
      throw InputError(fmt::format("each row of {} must be of one of the passes", quote(name)));
    tensor.dtype = dtype_at(entry, "dtype");
    tensor.listings = count_at(entry, "listings");
    if (entry.contains("ranks")) {
      const std::vector<int64_t> ranks = counts_in(entry["ranks"], comm::kMaxRanks);
      std::ranges::sort(tensor.ranks.emplace(ranks.begin(), ranks.end()));
    }
    if (entry.contains("copies")) tensor.copies = std::max<int64_t>(1, count_at(entry, "copies"));
    tensor.unseen = entry.value("unseen", "");
    tensor.holder = entry.value("holder", "");
    tensor.clipped_by = number_at(entry, "clipped_by", 1);
    tensor.clamp = number_at(entry, "clamp", tensor.clamp);
    tensor.is_stale = flag_at(entry, "stale", false);
    tensor.grad = vector("grad/" + name);
    tensor.kept = vector("kept/" + name);
    tensor.read = vector("read/" + name);
    tensor.read_dtype = dtype_at(entry, "weight_dtype");
    return tensor;
  }

  const SafetensorsReader& reader_;
  int64_t passes_ = 0;
  size_t arrays_ = 0;
};

}  // namespace

LedgerFile::LedgerFile(const std::filesystem::path& path) {
  const SafetensorsReader reader(path);
  const auto located = [&](std::string_view cause) {
    return InputError(fmt::format("{}: {}", printable(path.string()), printable(cause)));
  };
  try {
    LedgerParser(reader).parse(*this);
  } catch (const InputError& error) {
    throw located(error.what());
  } catch (const Json::exception& error) {
    throw located(cause_of(error));
  }
}

std::filesystem::path ledger_path(const std::filesystem::path& step_file) {
  const std::string name = step_file.filename().string();
  return step_file.parent_path() / ("passes" + name.substr(name.find('-')));
}

}  // namespace optbench::subject
