// A random generator per device. As CUDA's, its state is a seed and an offset that each random kernel advances.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "device.h"

namespace simulated {

// The random numbers of one kernel.
struct Draw {
  uint64_t seed = 0, offset = 0;

  // Kernels with another `variant` get other numbers.
  at::Generator on_host(uint64_t variant = 0) const {
    return at::detail::createCPUGenerator(mix(mix(mix(seed) + offset) + variant));
  }

  // The CPU generator uses only 32 bits of its seed, so every bit of the input must reach those.
  static uint64_t mix(uint64_t value) {
    for (int round = 0; round < 2; ++round) value = (value ^ (value >> 32) ^ 1) * 0x9e3779b97f4a7c15;
    return value ^ (value >> 32);
  }
};

// A captured kernel keeps its offset within the graph. A replay adds that to the offset which it finds.
struct RandomState {
  uint64_t seed = c10::default_rng_seed_val, offset = 0, offset_in_graph = 0, offset_at_replay = 0;
  bool is_capturing = false;

  uint64_t& current_offset() { return current_capture() ? offset_in_graph : offset; }

  Draw advance() {
    Locked locked(state_lock());
    TORCH_CHECK(is_capturing || !current_capture(), "Attempt to increase offset for a CUDA generator not in capture mode.");
    TORCH_CHECK(!is_capturing || current_capture(), "Offset increment outside graph capture encountered unexpectedly.");
    return {seed, std::exchange(current_offset(), current_offset() + 4)};
  }
};

class DeviceGenerator : public c10::GeneratorImpl {
 public:
  std::shared_ptr<RandomState> state;

  explicit DeviceGenerator(c10::DeviceIndex index, std::shared_ptr<RandomState> state = std::make_shared<RandomState>())
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)), state(std::move(state)) {}

  static DeviceGenerator& of(const at::Generator& generator) {
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                generator.device().type(), "'");
    return *generator.get<DeviceGenerator>();
  }

  static void refuse_in_capture(const char* method) {
    TORCH_CHECK(!current_capture(), "Cannot call CUDAGeneratorImpl::", method, " during CUDA graph capture.");
  }

  uint64_t current_seed() const override { return state->seed; }
  void set_current_seed(uint64_t seed) override {
    if (!current_capture()) state->seed = seed, state->offset = 0;
    TORCH_CHECK(seed == state->seed,
                "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new seed is the same as "
                "the original seed.");
  }
  uint64_t get_offset() const override { return refuse_in_capture("get_offset"), state->offset; }
  void set_offset(uint64_t offset) override {
    refuse_in_capture("set_offset");
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  uint64_t seed() override {
    refuse_in_capture("seed");
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const Draw next{state->seed, state->current_offset()};
    auto bytes = at::detail::empty_cpu({sizeof(Draw)}, c10::kByte);
    memcpy(bytes.mutable_data_ptr(), &next, sizeof(Draw));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(Draw), "RNG state is wrong size");
    Draw next;
    memcpy(&next, bytes.data(), sizeof(Draw));
    set_current_seed(next.seed);
    state->current_offset() = next.offset;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<DeviceGenerator>(device().index(), state);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state = of(at::Generator(other)).state;
  }

 private:
  DeviceGenerator* clone_impl() const override {
    refuse_in_capture("clone_impl");
    return new DeviceGenerator(device().index(), std::make_shared<RandomState>(RandomState{state->seed, state->offset}));
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto* generators = new at::Generator[kMaxDevices];
  Locked locked(state_lock());
  auto& generator = generators[index = index_or_current(index)];
  if (!generator.defined()) (generator = at::make_generator<DeviceGenerator>(index)).seed();
  return generator;
}

}  // namespace simulated
