// The capture of a CUDA graph: which streams take part in it, what it has recorded, and the calls that break it.
#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <thread>

namespace simulated {

// One lock for all shared state. It is recursive because freeing a tensor takes it too.
inline std::recursive_mutex& state_lock() {
  static auto* lock = new std::recursive_mutex;
  return *lock;
}
using Locked = std::lock_guard<std::recursive_mutex>;

struct Pool;
using StepCounts = std::map<c10::StreamId, int64_t>;  // for each stream, how many of its steps come before some point
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };  // the values of `capture_error_mode`
inline const char* const kNotWhileCapturing = "operation not permitted when stream is capturing";

struct Capture {
  int64_t number;  // later captures have higher ones
  CaptureMode mode;
  c10::StreamId first_stream;
  std::shared_ptr<Pool> pool;
  std::thread::id thread = std::this_thread::get_id();
  std::map<c10::StreamId, StepCounts> streams = {{first_stream, {}}};  // a stream joins by waiting for one of these
  bool is_broken = false;
  std::vector<std::function<void()>> steps;
  std::set<std::weak_ptr<void>, std::owner_less<>> needs;  // what the steps use, but do not keep alive
  std::set<const void*> own_pinned_memory;

  void check_whole() const {
    TORCH_CHECK(!is_broken, "CUDA error: operation failed due to a previous error during capture");
  }

  [[noreturn]] void fail(const char* why) {
    is_broken = true;
    C10_THROW_ERROR(Error, c10::str("CUDA error: ", why));
  }

  void add(c10::StreamId stream, std::function<void()> step) {
    Locked locked(state_lock());
    check_whole();
    ++streams[stream][stream];
    steps.push_back(std::move(step));
  }

  void need(std::weak_ptr<void> object) {
    Locked locked(state_lock());
    needs.insert(std::move(object));
  }

  // Whether this thread may make a call that CUDA counts as unsafe, such as waiting for another stream.
  bool allows_unsafe_call() const {
    return mode == kRelaxed || (mode == kThreadLocal && thread != std::this_thread::get_id());
  }
};

// A process has one capture at a time.
inline std::shared_ptr<Capture>& capture_slot() {
  static auto* slot = new std::shared_ptr<Capture>;
  return *slot;
}

inline std::shared_ptr<Capture> any_capture() {
  Locked locked(state_lock());
  return capture_slot();
}

inline std::shared_ptr<Capture> capture_of(c10::StreamId stream) {
  Locked locked(state_lock());
  return capture_slot() && capture_slot()->streams.count(stream) ? capture_slot() : nullptr;
}

// Comes before the host asks about a stream or waits for it. Stream 0, the default one, never captures.
inline void check_unsafe_call(c10::StreamId stream = 0) {
  const auto capture = any_capture();
  if (capture && (capture_of(stream) || !capture->allows_unsafe_call())) capture->fail(kNotWhileCapturing);
}

}  // namespace simulated
