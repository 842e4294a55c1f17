#include "lib/reference/stored_state.h"

#include "lib/reference/rounding.h"

namespace optbench::reference {

void StoredState::start(const Storage& storage, std::span<const float> weights, float tensor_amax) {
  storage_ = storage;
  for (const Slot slot : kSlots) values_[slot].assign(storage.has(slot) ? weights.size() : 0, 0.0F);
  values_[Slot::param].assign(weights.begin(), weights.end());
  if (!storage.has(Slot::master)) return;
  values_[Slot::master] = values_[Slot::param];
  SlotFormat format = storage.format(Slot::master);
  format.rounding = Rounding::nearest;
  const RandomStream unused(0, Purpose::weight_rounding, 0, 0);
  reference::store(format, unused, 0, tensor_amax, values_[Slot::master]);
}

void StoredState::assign(const Storage& storage, const StateView& state) {
  storage_ = storage;
  for (const Slot slot : kSlots) values_[slot].assign(state[slot].begin(), state[slot].end());
}

void StoredState::advance(const Update& update, std::span<const float> grad) {
  PerSlot<std::span<float>> moments;
  for (const Slot slot : kMoments) moments[slot] = values_[slot];
  apply(update, grad, values_[storage_.weight()], moments);
}

void StoredState::store(const Position& position, const PerSlot<float>& tensor_amax) {
  if (storage_.has(Slot::master) && !storage_.has_fp8_param())
    cast_to_param(storage_, values_[Slot::master], values_[Slot::param]);
  const auto round = [&](Slot slot, Purpose purpose) {
    if (!storage_.has(slot)) return;
    const RandomStream stream(position.seed, purpose, position.tensor,
                              static_cast<uint64_t>(position.step));
    reference::store(storage_.format(slot), stream.through(position.elements), 0, tensor_amax[slot],
                     values_[slot]);
  };
  round(storage_.weight(), Purpose::weight_rounding);
  auto purpose = static_cast<uint8_t>(Purpose::first_moment_rounding);
  for (const SlotSpec& moment : storage_.rule().slots) {
    if (!moment.only_fp32) round(moment.slot, Purpose{purpose++});
  }
}

StateView StoredState::view() const {
  StateView state;
  for (const Slot slot : kSlots) state[slot] = values_[slot];
  return state;
}

}  // namespace optbench::reference
