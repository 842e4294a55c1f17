#include "lib/optim/state_access.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "kernels/scales.h"
#include "lib/core/errors.h"

namespace optbench::optim {
namespace {

using kernels::Codec;

constexpr int64_t kPieceLength = 1 << 16;
static_assert(kPieceLength % kernels::kLargestBlock == 0);

const kernels::cpu::KernelSet& host_kernels() { return kernels::cpu::kernel_sets().front(); }

size_t bytes_of(Codec codec, int64_t count) {
  return static_cast<size_t>(count * code_bytes(codec));
}

// The buffer is left uninitialised: it is about to be filled, and checks read state constantly.
template <class T>
std::unique_ptr<T[]> staging(size_t count) {
  return std::make_unique_for_overwrite<T[]>(count);
}

template <class Visit>
void for_each_piece(int64_t length, const ValueSource& source, Visit visit) {
  std::vector<float> values;
  for (int64_t begin = 0; begin < length; begin += kPieceLength) {
    values.resize(static_cast<size_t>(std::min(kPieceLength, length - begin)));
    source(begin, values);
    visit(begin, std::span<const float>(values));
  }
}

// The largest finite magnitude, as its bits.
uint32_t amax_bits(std::span<const float> values) {
  uint32_t amax = 0;
  for (const float value : values) amax = std::max(amax, kernels::finite_magnitude_bits(value));
  return amax;
}

uint32_t amax_bits(int64_t length, const ValueSource& source) {
  uint32_t amax = 0;
  for_each_piece(length, source, [&](int64_t /*begin*/, std::span<const float> values) {
    amax = std::max(amax, amax_bits(values));
  });
  return amax;
}

void read_split(const CodedArray& master, int64_t begin, std::span<float> values) {
  const auto params = staging<uint16_t>(values.size());
  const auto rests = staging<uint16_t>(values.size());
  const size_t bytes = bytes_of(master.codec, std::ssize(values));
  master.backend.download(master.param + begin, bytes, params.get());
  master.backend.download(master.code_at(begin), bytes, rests.get());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = kernels::join_master(master.codec, {params[i], rests[i]});
}

void write_split(const CodedArray& master, const ValueSource& source) {
  std::vector<uint16_t> params;
  std::vector<uint16_t> rests;
  for_each_piece(master.length, source, [&](int64_t begin, std::span<const float> values) {
    params.resize(values.size());
    rests.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const kernels::SplitMaster split = kernels::split_master(master.codec, values[i]);
      params[i] = static_cast<uint16_t>(split.param);
      rests[i] = static_cast<uint16_t>(split.rest);
    }
    const size_t bytes = bytes_of(master.codec, std::ssize(values));
    master.backend.upload(params.data(), bytes, master.param + begin);
    master.backend.upload(rests.data(), bytes, master.code_at(begin));
  });
}

// Fills an fp32 master from its bf16 parameter, which is cast as a matrix and a last short row.
void widen_param(const CodedArray& master) {
  // A GPU's block takes a square of this side, which is then one run of memory.
  constexpr int64_t kColumns = 16;
  const auto widen = [&](int64_t first, int64_t rows, int64_t columns) {
    if (rows * columns == 0) return;
    master.backend.cast_matrix({.rows = rows,
                                .columns = columns,
                                .values = static_cast<float*>(master.place.codes) + first,
                                .codes = master.param + first},
                               kernels::MatrixPass::widen);
  };
  const int64_t rest = master.length % kColumns;
  widen(0, master.length / kColumns, kColumns);
  widen(master.length - rest, 1, rest);
}

}  // namespace

ValueSource source_of(std::span<const float> values) {
  return [values](int64_t begin, std::span<float> piece) {
    std::copy_n(values.begin() + begin, piece.size(), piece.begin());
  };
}

void CodedArray::read(int64_t begin, std::span<float> values) const {
  if (is_split(codec)) return read_split(*this, begin, values);
  const int64_t end = begin + std::ssize(values);
  if (codec == Codec::fp32)
    return backend.download(code_at(begin), values.size_bytes(), values.data());
  const auto codes = staging<std::byte>(bytes_of(codec, end - begin));
  backend.download(code_at(begin), bytes_of(codec, end - begin), codes.get());
  const int64_t covered = scale_length();
  std::vector<float> scales(static_cast<size_t>((end - 1) / covered - begin / covered + 1), 1.0F);
  if (is_scaled(codec)) {
    backend.download(place.scales + begin / covered, scales.size() * sizeof(float), scales.data());
  }
  int64_t at = begin;
  for (const float scale : scales) {
    const int64_t stop = std::min(end, (at / covered + 1) * covered);
    host_kernels().widen(codec, codes.get() + bytes_of(codec, at - begin), stop - at, scale,
                         values.data() + (at - begin));
    at = stop;
  }
}

void CodedArray::write(const ValueSource& source) const {
  if (is_split(codec)) return write_split(*this, source);
  const bool scaled = is_scaled(codec);
  const int64_t covered = scale_length();
  const bool spans_pieces = scaled && covered > kPieceLength;
  const uint32_t whole_amax = spans_pieces ? amax_bits(length, source) : 0;
  std::vector<std::byte> codes;
  std::vector<float> scales;
  for_each_piece(length, source, [&](int64_t begin, std::span<const float> values) {
    codes.resize(bytes_of(codec, std::ssize(values)));
    scales.clear();
    for (int64_t at = 0; at < std::ssize(values); at += covered) {
      const int64_t count = std::min(covered, std::ssize(values) - at);
      const auto run = values.subspan(static_cast<size_t>(at), static_cast<size_t>(count));
      kernels::Scale scale;
      if (scaled) {
        scale = kernels::scale_for(codec, spans_pieces ? whole_amax : amax_bits(run));
        scales.push_back(scale.decode);
      }
      host_kernels().narrow(codec, run.data(), count, scale.encode,
                            codes.data() + bytes_of(codec, at));
    }
    backend.upload(codes.data(), codes.size(), code_at(begin));
    if (scaled) {
      backend.upload(scales.data(), scales.size() * sizeof(float), place.scales + begin / covered);
    }
  });
}

CodedArray StateAccess::array_of(Slot slot) const {
  if (slot == Slot::param)
    return {backend_, tensor_.formats.param, {tensor_.param, nullptr}, tensor_.length, kPerTensor};
  const int state = state_index(managed_.storage, slot);
  return {backend_,      state_codec(tensor_.formats, state),  tensor_.state[state], tensor_.length,
          tensor_.block, static_cast<uint16_t*>(tensor_.param)};
}

void StateAccess::read(Slot slot, int64_t begin, std::span<float> values) const {
  const CodedArray array = array_of(slot);
  for (int64_t done = 0; done < std::ssize(values); done += kPieceLength) {
    const auto piece =
        values.subspan(static_cast<size_t>(done),
                       static_cast<size_t>(std::min(kPieceLength, std::ssize(values) - done)));
    if (managed_.storage.is_factored(slot)) {
      read_factored(slot, begin + done, piece);
    } else if (slot == Slot::param && managed_.cast) {
      const int64_t first = begin + done;
      const ElementMap in_grid = managed_.piece ? managed_.piece->in_grid : ElementMap{};
      in_grid.from(first).for_each_run(piece, [&](int64_t cell, std::span<float> run) {
        read_fp8_param(first + (run.data() - piece.data()), cell, run);
      });
    } else {
      array.read(begin + done, piece);
    }
  }
}

void StateAccess::read_factored(Slot slot, int64_t begin, std::span<float> values) const {
  const RuleSpec& rule = managed_.storage.rule();
  const SlotSpec& moment = rule.slots[rule.position_of(slot)];
  const ElementMap elements = managed_.piece ? managed_.piece->logical : ElementMap{};
  std::vector<int64_t> lines(values.size());
  for (int64_t& line : lines)
    line = moment.index_for(managed_.logical_shape(), elements.logical(begin++));
  const auto [first, last] = std::ranges::minmax(lines);
  std::vector<float> kept(static_cast<size_t>(last + 1 - first));
  backend_.download(array_of(slot).code_at(first), kept.size() * sizeof(float), kept.data());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = kept[static_cast<size_t>(lines[i] - first)];
}

void StateAccess::read_fp8_param(int64_t element, int64_t begin, std::span<float> values) const {
  const kernels::CastWork& cast = managed_.cast.value();
  const int64_t end = begin + std::ssize(values);
  const auto codes = staging<uint8_t>(values.size());
  backend_.download(cast.codes + element, values.size(), codes.get());
  const int64_t first_scale = scale_index(cast, begin / cast.columns, 0);
  const auto count = static_cast<size_t>(
      scale_index(cast, (end - 1) / cast.columns, cast.columns - 1) - first_scale + 1);
  std::vector<float> scales(count);
  if (cast.scaling == kernels::CastScaling::mx_32) {
    std::vector<uint8_t> exponents(count);
    backend_.download(static_cast<uint8_t*>(cast.scales) + first_scale, count, exponents.data());
    std::transform(exponents.begin(), exponents.end(), scales.begin(),
                   [](uint8_t exponent) { return kernels::mx_value(exponent); });
  } else {
    backend_.download(static_cast<float*>(cast.scales) + first_scale, count * sizeof(float),
                      scales.data());
  }
  const int64_t width = block_columns(cast.scaling);
  for (int64_t at = begin; at < end;) {
    const int64_t column = at % cast.columns;
    const int64_t length = std::min({end - at, cast.columns - column, width - column % width});
    const float scale =
        scales[static_cast<size_t>(scale_index(cast, at / cast.columns, column) - first_scale)];
    host_kernels().widen(Codec::scaled_fp8, codes.get() + (at - begin), length, scale,
                         values.data() + (at - begin));
    at += length;
  }
}

void StateAccess::write(Slot slot, const ValueSource& source) const {
  if (tensor_.length == 0) return;
  if (managed_.storage.is_factored(slot))
    throw InputError(
        fmt::format("{} has no value for each weight; load it from a state dict", name_of(slot)));
  if (managed_.cast && is_weight(slot)) {
    array_of(Slot::master).write(source);
    if (!managed_.piece) backend_.cast(*managed_.cast);
    return;
  }
  array_of(slot).write(source);
  if (slot == Slot::master && !is_split(tensor_.formats.master))
    array_of(Slot::param).write(source);
  if (slot == Slot::param) adopt_param();
}

// A bf16 parameter's master is made in the back end's own memory. Other formats go by the host.
void StateAccess::adopt_param() const {
  if (!managed_.storage.has(Slot::master)) return;
  const CodedArray master = array_of(Slot::master);
  // The parameter is the whole of the master, so nothing is left over.
  if (is_split(master.codec))
    return backend_.clear(master.code_at(0), bytes_of(master.codec, master.length));
  if (tensor_.formats.param == Codec::bf16 && master.codec == Codec::fp32)
    return widen_param(master);
  adopt_master([&](int64_t begin, std::span<float> values) { read(Slot::param, begin, values); });
}

void StateAccess::adopt_master(const ValueSource& source) const {
  array_of(Slot::master).write(source);
  if (!managed_.cast || managed_.piece || managed_.cast->scaling != kernels::CastScaling::delayed)
    return;
  kernels::CastWork on_host = *managed_.cast;
  std::vector<float> state(1 + static_cast<size_t>(on_host.history_length));
  on_host.delayed_state = state.data();
  backend_.download(managed_.cast->delayed_state, state.size() * sizeof(float), state.data());
  kernels::advance_delayed_scale(on_host, amax_bits(tensor_.length, source));
  backend_.upload(state.data(), state.size() * sizeof(float), managed_.cast->delayed_state);
}

}  // namespace optbench::optim
