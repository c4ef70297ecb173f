// The device's queue of work. Kernels run at once, so it holds only what the host can notice of real queuing:
// copies to the host that are not valid yet, time during which the device is busy, and counts of the calls.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <thread>

namespace simulated {

// One lock for all shared state. It is recursive because freeing a tensor takes it too.
inline std::recursive_mutex& state_lock() {
  static auto* lock = new std::recursive_mutex;
  return *lock;
}
using Locked = std::lock_guard<std::recursive_mutex>;

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A place in the queue, as an event records it.
struct Mark {
  double time;     // when the device gets there
  int64_t copies;  // how many copies to the host were queued before it
};

enum SyncDebugMode { kSilent, kWarn, kError };  // the values of torch.cuda.set_sync_debug_mode

class Queue {
 public:
  std::atomic<int64_t> launches{0}, syncs{0};
  std::atomic<int> sync_debug_mode{kSilent};
  std::atomic<void (*)()> on_sync{nullptr};

  Mark end() {
    Locked locked(state_lock());
    return {std::max(now(), busy_until_), queued_copies_};
  }

  void keep_busy(double seconds) {
    Locked locked(state_lock());
    busy_until_ = std::max(now(), busy_until_) + seconds;
  }

  // `target` gets `values` only when the host has waited for this copy. Until then it holds NaN, or -1.
  void copy_later(const at::Tensor& target, at::Tensor values) {
    target.fill_(target.is_floating_point() ? c10::Scalar(NAN) : target.is_signed() ? c10::Scalar(-1) : c10::Scalar(255));
    Locked locked(state_lock());
    copies_.push_back({target, std::move(values), ++queued_copies_});
  }

  // A later copy back to the device is queued after the copy to `host`, and so must see its values.
  void finish_copies_to(const at::Tensor& host) {
    Locked locked(state_lock());
    int64_t last = 0;
    for (const auto& copy : copies_) last = copy.target.is_alias_of(host) ? copy.number : last;
    finish_copies(last);
  }

  bool has_passed(Mark mark) {
    const bool passed = now() >= mark.time;
    if (passed) finish_copies(mark.copies);
    return passed;
  }

  void wait_for(Mark mark) {
    ++syncs;
    if (auto notify = on_sync.load()) notify();
    while (!has_passed(mark)) sleep_until(mark.time);
  }

  // What `.item()` and `torch.cuda.synchronize()` do.
  void synchronize() {
    TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation");
    if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation");
    wait_for(end());
  }

  static void sleep_until(double time) {
    while (now() < time) std::this_thread::sleep_for(std::chrono::duration<double>(std::min(time - now(), 1.0)));
  }

 private:
  struct Copy {
    at::Tensor target, values;
    int64_t number;
  };

  void finish_copies(int64_t up_to) {
    Locked locked(state_lock());
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    for (; !copies_.empty() && copies_.front().number <= up_to; copies_.pop_front())
      copies_.front().target.copy_(copies_.front().values);
  }

  double busy_until_ = 0;
  int64_t queued_copies_ = 0;
  std::deque<Copy> copies_;
};

inline Queue& queue() {
  static auto* instance = new Queue;  // never destroyed, since tensors may outlive static objects
  return *instance;
}

}  // namespace simulated
