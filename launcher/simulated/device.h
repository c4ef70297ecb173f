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

inline thread_local c10::StreamId current_streams[kMaxDevices] = {};

inline c10::StreamId current_stream(c10::Device device = c10::kCUDA) {
  return current_streams[device.has_index() ? device.index() : current_device];
}

inline std::shared_ptr<Capture> current_capture(c10::Device device = c10::kCUDA) {
  return capture_of(current_stream(device));
}

// Does `work` now, or at each replay if the stream is capturing.
inline void run_or_capture(c10::StreamId stream, std::function<void()> work) {
  const auto capture = capture_of(stream);
  capture ? capture->add(stream, std::move(work)) : work();
}

struct Event {
  Mark mark;
  int64_t capture = 0;  // If a capture has recorded it, it only orders the streams of that capture.
  StepCounts steps_before;
};
inline thread_local bool event_is_external = false;  // torch's interface for events has no such flag

// Each thread has a current stream. Kernels run in the order of the calls, whichever stream they are on.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  static inline std::atomic<c10::StreamId> last_stream{0};

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, cuda(device.index()), id);
  }
  static std::shared_ptr<Event>& event_at(void* handle) { return *static_cast<std::shared_ptr<Event>*>(handle); }
  static Mark mark(void* handle) {
    check_unsafe_call();
    if (!event_at(handle)->capture) return event_at(handle)->mark;
    const char* why = "operation not permitted on an event last recorded in a capturing stream";
    if (const auto capture = any_capture()) capture->fail(why);
    TORCH_CHECK(false, "CUDA error: ", why);
  }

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
  void synchronizeDevice(c10::DeviceIndex) const override {
    if (const auto capture = any_capture()) capture->fail(kNotWhileCapturing);
    queue().wait_for(queue().end_of_all());
  }

  c10::Stream getStream(c10::Device device) const override { return stream(device, current_stream(cuda(device.index()))); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++last_stream); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    check_unsafe_call(stream.id());
    return queue().has_passed(queue().end(stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override { queue().synchronize(stream.id()); }
  bool isStreamCapturing(const c10::Stream& stream) const override { return capture_of(stream.id()) != nullptr; }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*handle) *handle = new std::shared_ptr<Event>(new Event);
    queue().wait_for_driver();
    Locked locked(state_lock());
    const auto& event = event_at(*handle);
    const auto capture = capture_of(stream.id());
    if (!capture) *event = {queue().end(stream.id())};
    else if (!event_is_external) *event = {{}, capture->number, capture->streams[stream.id()]};
    else
      capture->need(event),
          capture->add(stream.id(), [event = event.get()] { *event = {queue().end(current_stream())}; });
  }
  void block(void* handle, const c10::Stream& stream) const override {
    if (!handle) return;
    Locked locked(state_lock());
    const auto& event = event_at(handle);
    const auto capture = any_capture();
    if (capture && event->capture == capture->number) {
      if (stream.id() == 0) capture->fail("operation would make the legacy stream depend on a capturing blocking stream");
      auto& counts = capture->streams[stream.id()];
      for (const auto& [other, count] : event->steps_before) counts[other] = std::max(counts[other], count);
    } else if (!capture_of(stream.id())) {
      TORCH_CHECK(!event->capture,
                  "CUDA error: invalid argument. The event was last recorded in a capture, and is not external.");
      queue().keep_busy_until(stream.id(), event->mark.time);
    } else {
      if (!event_is_external) capture->fail("dependency created on uncaptured work in another stream");
      capture->need(event);
      capture->add(stream.id(), [event = event.get()] { queue().keep_busy_until(current_stream(), event->mark.time); });
    }
  }
  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    delete static_cast<std::shared_ptr<Event>*>(handle);
  }
  bool queryEvent(void* event) const override { return !event || queue().has_passed(mark(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) queue().wait_for(mark(event));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1000 * (mark(end).time - mark(start).time);
  }
};

}  // namespace simulated
