// A random generator per device. As CUDA's, its state is a seed and an offset that each random kernel advances.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "device.h"

namespace simulated {

class DeviceGenerator : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // The CPU generator that one kernel draws from. Kernels with another `variant` get other numbers.
  at::Generator for_next_kernel(uint64_t variant) {
    std::lock_guard<std::mutex> locked(mutex_);
    const uint64_t mixed = mix(mix(mix(state_.seed) + state_.offset) + variant);
    state_.offset += 4;
    return at::detail::createCPUGenerator(mixed);
  }

  uint64_t current_seed() const override { return state_.seed; }
  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t get_offset() const override { return state_.offset; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(&state_, bytes.data(), sizeof(State));
  }

 private:
  struct State {
    uint64_t seed, offset;
  };

  // The CPU generator uses only 32 bits of its seed, so every bit of the input must reach those.
  static uint64_t mix(uint64_t value) {
    for (int round = 0; round < 2; ++round) value = (value ^ (value >> 32) ^ 1) * 0x9e3779b97f4a7c15;
    return value ^ (value >> 32);
  }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto* generators = new at::Generator[kMaxDevices];
  Locked locked(state_lock());
  auto& generator = generators[index = index_or_current(index)];
  if (!generator.defined()) (generator = at::make_generator<DeviceGenerator>(index)).seed();
  return generator;
}

inline at::Generator host_generator(const c10::IValue& given, c10::Device device, uint64_t variant = 0) {
  const auto generator = given.isNone() ? default_generator(device.index()) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->for_next_kernel(variant);
}

}  // namespace simulated
