// Devices, streams and events.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "queue.h"

namespace simulated {

constexpr int kMaxDevices = 127;  // a device index is one signed byte
inline thread_local c10::DeviceIndex current_device = 0;

// As many as CUDA_VISIBLE_DEVICES names. If it names none, one per worker of this node, or 8 outside a job.
inline c10::DeviceIndex device_count() {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *workers = getenv("LOCAL_WORLD_SIZE");
  int count = workers ? atoi(workers) : 8;
  if (visible && *visible && *visible != '-') count = 1 + std::count(visible, visible + strlen(visible), ',');
  return std::clamp(count, 1, kMaxDevices);
}

inline c10::DeviceIndex index_or_current(c10::DeviceIndex index) {
  TORCH_CHECK(index <= 0 || index < device_count(), "CUDA error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

inline c10::Device cuda(c10::DeviceIndex index) { return {c10::kCUDA, index_or_current(index)}; }

// Streams have identities, and each thread has a current one. All of them feed the one queue, in the order of the calls.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::StreamId current_stream[kMaxDevices] = {};
  static inline std::atomic<c10::StreamId> last_stream{0};

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, cuda(device.index()), id);
  }
  static Mark& mark(void* event) { return *static_cast<Mark*>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(c10::Device device) const override { current_device = index_or_current(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex) const override { queue().synchronize(); }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream[index_or_current(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++last_stream); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream[next.device_index()], next.id()));
  }
  bool queryStream(const c10::Stream&) const override { return queue().has_passed(queue().end()); }
  void synchronizeStream(const c10::Stream&) const override { queue().synchronize(); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Mark;
    mark(*event) = queue().end();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Mark*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return !event || queue().has_passed(mark(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) queue().wait_for(mark(event));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1000 * (mark(end).time - mark(start).time);
  }
};

}  // namespace simulated
