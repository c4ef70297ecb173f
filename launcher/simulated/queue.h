// The device's queues of work. Kernels run at once, so they hold only what the host can notice of real queuing:
// copies to the host that are not valid yet, time during which a stream is busy, a failed assert, and counts of calls.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <chrono>
#include <list>

#include "capture.h"

namespace simulated {

// Keeps autograd, autocast and Python's dispatch modes from seeing the ops that stand in for the device's work.
struct Unobserved : c10::impl::ExcludeDispatchKeyGuard {
  Unobserved()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                                c10::python_ks) {}
};

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A place in a stream, as an event records it.
struct Mark {
  double time = 0;     // when the device gets there
  int64_t copies = 0;  // how many copies to the host were queued before it
};

enum SyncDebugMode { kSilent, kWarn, kError };  // the values of torch.cuda.set_sync_debug_mode

class Queue {
 public:
  std::atomic<int64_t> launches{0}, syncs{0};
  std::atomic<int> sync_debug_mode{kSilent};
  std::atomic<void (*)()> on_sync{nullptr};
  std::atomic<bool> launches_block{false};  // CUDA_LAUNCH_BLOCKING

  // A kernel's assert has failed. The host learns of it as late as it can: when it next asks about the device.
  void fail_assert(const std::string& kernel, const std::string& assertion) {
    if (!has_failed_.exchange(true))
      fprintf(stderr, "%s: block: [0,0,0], thread: [0,0,0] Assertion `%s` failed.\n", kernel.c_str(), assertion.c_str());
  }

  // Once this has raised, every later call to the device does.
  void report_failure() {
    if (!has_failed_) return;
    has_reported_ = true;
    throw c10::AcceleratorError(
        {__func__, __FILE__, __LINE__}, 710,
        c10::str("CUDA error: device-side assert triggered",
                 launches_block ? ""
                                : "\nCUDA kernel errors might be asynchronously reported at some other API call, so the "
                                  "stacktrace below might be incorrect.\nFor debugging consider passing "
                                  "CUDA_LAUNCH_BLOCKING=1"));
  }

  void after_launch() {
    if (launches_block) report_failure();
  }

  Mark end(c10::StreamId stream) {
    Locked locked(state_lock());
    const auto busy = busy_until_.find(stream);
    return {std::max(now(), busy == busy_until_.end() ? 0 : busy->second), queued_copies_};
  }

  Mark end_of_all() {
    Locked locked(state_lock());
    Mark last = end(0);
    for (const auto& [stream, time] : busy_until_) last.time = std::max(last.time, time);
    return last;
  }

  void keep_busy_until(c10::StreamId stream, double time) {
    Locked locked(state_lock());
    if (time > end(stream).time) busy_until_[stream] = time;
  }

  void launch() {
    wait_for_driver();
    ++launches;
  }

  // `target` gets `values` only when the host has waited for this copy. Until then it holds NaN, or -1.
  void copy_later(c10::StreamId stream, at::Tensor target, at::Tensor values) {
    target.fill_(target.is_floating_point() ? c10::Scalar(NAN) : target.is_signed() ? c10::Scalar(-1) : c10::Scalar(255));
    Locked locked(state_lock());
    ++queued_copies_;
    copies_.push_back({std::move(target), std::move(values), end(stream)});
  }

  // A later copy back to the device is queued after the copy to `host`, and so must see its values.
  void finish_copies_to(const at::Tensor& host) {
    Mark last;
    {
      Locked locked(state_lock());
      for (const auto& copy : copies_) last = copy.target.is_alias_of(host) ? copy.done : last;
    }
    finish_copies(last);
  }

  bool has_passed(Mark mark) {
    wait_for_driver();
    report_failure();
    const bool passed = now() >= mark.time;
    if (passed) finish_copies(mark);
    return passed;
  }

  void wait_for(Mark mark) {
    ++syncs;
    if (auto notify = on_sync.load()) notify();
    while (!has_passed(mark)) sleep_until(mark.time);
  }

  // What `.item()` does. While a thread waits in a copy to the host, the driver serves no other thread.
  void synchronize(c10::StreamId stream, bool in_copy_to_host = false) {
    TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation");
    if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation");
    check_unsafe_call(stream);
    const Mark mark = end(stream);
    if (in_copy_to_host) driver_busy_until_ = std::max(driver_busy_until_.load(), mark.time);
    wait_for(mark);
  }

  void wait_for_driver() {
    sleep_until(driver_busy_until_);
    if (has_reported_) report_failure();
  }

  static void sleep_until(double time) {
    while (now() < time) std::this_thread::sleep_for(std::chrono::duration<double>(std::min(time - now(), 1.0)));
  }

 private:
  struct Copy {
    at::Tensor target, values;
    Mark done;
  };

  void finish_copies(Mark up_to) {
    std::list<Copy> finished;  // Freed after the lock, since freeing a tensor may wait for Python's GIL.
    Locked locked(state_lock());
    const Unobserved unobserved;
    for (auto next = copies_.begin(); next != copies_.end();) {
      const auto copy = next++;
      if (copy->done.copies > up_to.copies || copy->done.time > up_to.time) continue;
      copy->target.copy_(copy->values);
      finished.splice(finished.end(), copies_, copy);
    }
  }

  std::map<c10::StreamId, double> busy_until_;
  std::atomic<double> driver_busy_until_{0};
  std::atomic<bool> has_failed_{false}, has_reported_{false};
  int64_t queued_copies_ = 0;
  std::list<Copy> copies_;
};

inline Queue& queue() {
  static auto* instance = new Queue;  // never destroyed, since tensors may outlive static objects
  return *instance;
}

}  // namespace simulated
