#include "lib/step/declared_formats.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

void require_among(std::string_view what, const std::string& word,
                   const std::vector<std::string>& choices) {
  if (std::find(choices.begin(), choices.end(), word) == choices.end())
    throw InputError(fmt::format("unknown {} {}; {}", what, quote(word), suggest(word, choices)));
}

std::shared_ptr<const Codebook> codebook_of(const Json& entry) {
  Codebook book{{}, number_at(entry, "least_scale", 0), number_at(entry, "resolution", 0)};
  for (const double code : entry.at("codes").get<std::vector<double>>())
    book.codes.push_back(static_cast<float>(std::clamp(code, -2.0, 2.0)));
  std::sort(book.codes.begin(), book.codes.end());
  book.codes.erase(std::unique(book.codes.begin(), book.codes.end()), book.codes.end());
  if (book.codes.size() < 2 || book.codes.size() > 256 || book.codes.front() < -1 ||
      book.codes.back() > 1 || book.least_scale < 0 || book.resolution < 0)
    throw InputError(
        "a codebook needs 2 to 256 codes from -1 to 1, and nothing negative beside them");
  return std::make_shared<Codebook>(std::move(book));
}

}  // namespace

DType dtype_named(const std::string& name) {
  if (const std::optional<DType> dtype = dtype_spelt(name)) return *dtype;
  throw InputError(fmt::format("unknown dtype {}; {}", quote(name),
                               suggest(name, {"fp32", "bf16", "fp16", "fp8"})));
}

SlotFormat declared_format(DType saved, const Json& entry) {
  if (!entry.is_object()) throw InputError("a slot's format must be an object");
  for (auto item = entry.begin(); item != entry.end(); ++item)
    require_among("key", item.key(),
                  {"dtype", "block", "rounding", "codes", "least_scale", "resolution", "amax"});
  SlotFormat format{.dtype = saved};
  const std::string dtype = lowercase(entry.value("dtype", std::string(traits(saved).name)));
  if (dtype == "remainder") {
    format.split = true;
  } else if (dtype == "kahan") {
    format.dtype = DType::kahan;
    format.split = true;
  } else if (dtype == "codebook") {
    format.dtype = DType::codebook;
    format.codebook = codebook_of(entry);
  } else {
    format.dtype = dtype_named(dtype);
  }
  const Json block = entry.value("block", Json());
  const FormatSpec& spec = traits(format.dtype);
  format.scaled = spec.needs_scale || (!block.is_null() && spec.scaled_max > 0);
  if (format.scaled && !block.is_null() && lowercase(scalar_text(block)) != "tensor") {
    const uint64_t length = parse_count(scalar_text(block)).value_or(0);
    if (length < 2 || length > 256 || 256 % length != 0)
      throw InputError("a block must be \"tensor\", or a power of two up to 256");
    format.block = static_cast<int>(length);
  }
  if (dtype == "codebook" && format.block == kPerTensor)
    throw InputError("a codebook needs a block");
  const std::string rounding = lowercase(entry.value("rounding", "nearest"));
  require_among("rounding", rounding, {"nearest", "stochastic"});
  if (rounding == "stochastic") format.rounding = Rounding::stochastic;
  return format;
}

void declare_slot(Slot slot, DType saved, const Json& entry, TensorRecord& tensor) {
  const SlotFormat format = declared_format(saved, entry);
  if (slot == Slot::param && format.scaled) throw InputError("a parameter cannot be scaled");
  if (slot != Slot::master && format.dtype == DType::kahan)
    throw InputError("only a master can have Kahan compensation");
  tensor.arithmetic.amax[slot] = entry.value("amax", 0.0F);
  tensor.storage.slots[slot] = format;
}

}  // namespace optbench::subject
