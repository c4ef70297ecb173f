// Device memory and pinned memory. Both are ordinary host memory that is accounted for.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <map>

#include "device.h"

namespace simulated {

// The same bytes, which belong to `device` and stay allocated while `owner` lives.
template <class Owner>
c10::DataPtr borrow(void* bytes, Owner* owner, c10::Device device) {
  return {bytes, owner, [](void* each) { delete static_cast<Owner*>(each); }, device};
}

class DeviceMemory : public c10::DeviceAllocator {
 public:
  double fraction[kMaxDevices];  // as torch.cuda.set_per_process_memory_fraction sets it

  DeviceMemory() { std::fill_n(fraction, kMaxDevices, 1.0); }

  static size_t capacity() {
    const char* gib = getenv("LAUNCHER_SIMULATED_MEMORY_GB");
    return (gib ? atof(gib) : 80) * (1 << 30);
  }

  // Counts host memory that a CPU kernel has allocated as memory of the device.
  c10::DataPtr adopt(c10::Storage host, c10::Device device) {
    void* bytes = host.mutable_data();
    return borrow(bytes, new Block(*this, std::move(host), device.index()), device);
  }

  c10::DataPtr allocate(size_t size) override {
    check_room(size, current_device);
    return adopt(c10::Storage(c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator()), cuda(-1));
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    return {capacity() - std::min<size_t>(capacity(), usage_[index].bytes.current), capacity()};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    c10::CachingDeviceAllocator::DeviceStats stats;
    // Nothing is cached, so all that is reserved is allocated. Entry 0 is the sum over the pools.
    stats.allocation[0] = stats.segment[0] = stats.active[0] = usage_[index].blocks;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = usage_[index].bytes;
    stats.num_ooms = usage_[index].failures;
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    usage_[index].bytes.reset_peak();
    usage_[index].blocks.reset_peak();
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    usage_[index].bytes.reset_accumulated();
    usage_[index].blocks.reset_accumulated();
    usage_[index].failures = 0;
  }

 private:
  struct Usage {
    c10::CachingAllocator::Stat bytes, blocks;
    int64_t failures = 0;
  };

  // One allocation, which is counted for as long as it lives.
  struct Block {
    DeviceMemory& memory;
    c10::Storage host;
    c10::DeviceIndex index;
    size_t size = (host.nbytes() + 511) / 512 * 512;  // CUDA's allocator rounds up in the same way

    Block(DeviceMemory& memory, c10::Storage bytes, c10::DeviceIndex index)
        : memory(memory), host(std::move(bytes)), index(index) {
      Locked locked(state_lock());
      memory.check_room(size, index);
      memory.usage_[index].bytes.increase(size);
      memory.usage_[index].blocks.increase(size > 0);
    }
    ~Block() {
      Locked locked(state_lock());
      memory.usage_[index].bytes.decrease(size);
      memory.usage_[index].blocks.decrease(size > 0);
    }
  };

  void check_room(size_t size, c10::DeviceIndex index) {
    using c10::CachingAllocator::format_size;
    Locked locked(state_lock());
    const size_t limit = capacity() * fraction[index], used = usage_[index].bytes.current;
    if (size == 0 || used + size <= limit) return;
    ++usage_[index].failures;
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". Simulated GPU ", int(index),
                             " allows ", format_size(limit), ", of which ", format_size(used), " is allocated."));
  }

  Usage usage_[kMaxDevices];
};

class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    auto* block = new Block(*this, size);
    return borrow(block->host.get(), block, c10::kCPU);
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }

  // What cudaHostRegister and cudaHostUnregister do.
  void add(const char* start, size_t size) {
    Locked locked(state_lock());
    starts_by_end_[start + size] = start;
  }
  void remove(const char* start) {
    Locked locked(state_lock());
    starts_by_end_.erase(starts_by_end_.upper_bound(start));
  }

  bool holds(const void* address) {
    Locked locked(state_lock());
    const auto block = starts_by_end_.upper_bound(address);
    return block != starts_by_end_.end() && block->second <= address;
  }

 private:
  struct Block {
    PinnedMemory& memory;
    c10::DataPtr host;
    const void* end;

    Block(PinnedMemory& memory, size_t size)
        : memory(memory), host(c10::GetCPUAllocator()->allocate(size)), end(static_cast<char*>(host.get()) + size) {
      Locked locked(state_lock());
      memory.starts_by_end_[end] = host.get();
    }
    ~Block() {
      Locked locked(state_lock());
      memory.starts_by_end_.erase(end);
    }
  };

  std::map<const void*, const void*> starts_by_end_;
};

inline DeviceMemory& device_memory() {
  static auto* instance = new DeviceMemory;
  return *instance;
}

inline PinnedMemory& pinned_memory() {
  static auto* instance = new PinnedMemory;
  return *instance;
}

}  // namespace simulated
