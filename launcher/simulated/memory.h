// Device memory and pinned memory. Both are ordinary host memory that is accounted for.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "device.h"

namespace simulated {

// The same bytes, which belong to `device` and stay allocated while `owner` lives.
template <class Owner>
c10::DataPtr borrow(void* bytes, Owner* owner, c10::Device device) {
  return {bytes, owner, [](void* each) { delete static_cast<Owner*>(each); }, device};
}

inline const char* const kUsesFreedMemory =
    "CUDA error: an illegal memory access was encountered. The graph uses a tensor or an event that was freed after "
    "its capture.";

// The memory of the graphs that share a pool. It keeps what their tensors free, for later tensors in a capture.
struct Pool {
  c10::DeviceIndex index;
  int graphs = 0;
  bool is_capturing = false;
  size_t allocated = 0, reserved = 0;
  std::multimap<size_t, c10::Storage> free_by_size;
  std::map<const c10::Storage*, int64_t> capture_of_tensor;
};

class DeviceMemory : public c10::DeviceAllocator {
 public:
  double fraction[kMaxDevices];  // as torch.cuda.set_per_process_memory_fraction sets it

  DeviceMemory() { std::fill_n(fraction, kMaxDevices, 1.0); }

  static size_t capacity() {
    const char* gib = getenv("LAUNCHER_SIMULATED_MEMORY_GB");
    return (gib ? atof(gib) : 80) * (1 << 30);
  }

  // Counts host memory that a CPU kernel has allocated as memory of the device. A capture takes only its size.
  c10::DataPtr adopt(c10::Storage host, c10::Device device) {
    if (!host.data()) return {nullptr, device};
    Locked locked(state_lock());
    auto block = std::make_shared<Block>(*this, std::move(host), device.index(), current_capture(device).get());
    void* bytes = block->host.mutable_data();
    blocks().emplace(bytes, std::move(block));
    // Copy-on-write works only if the deleter gets the address itself.
    return {bytes, bytes, [](void* bytes) { Locked locked(state_lock()); blocks().erase(blocks().find(bytes)); }, device};
  }

  // The address that a captured kernel keeps. Memory from outside the graph's pool may be freed before a replay.
  void* address_for(Capture& capture, const c10::StorageImpl& storage) {
    Locked locked(state_lock());
    const auto block = blocks().find(storage.data());
    if (block != blocks().end() && block->second->pool != capture.pool) capture.need(block->second);
    return const_cast<void*>(storage.data());
  }

  std::shared_ptr<Pool> begin_capture(int64_t pool_id) {
    Locked locked(state_lock());
    auto& pool = pools_[{current_device, pool_id}];
    TORCH_CHECK(!pool || pool->graphs > 0, "use_count > 0 INTERNAL ASSERT FAILED. All graphs of this pool were freed.");
    if (!pool) pool.reset(new Pool{current_device});
    TORCH_CHECK(!pool->is_capturing, "beginAllocateToPool: already recording to mempool_id");
    pool->is_capturing = true, ++pool->graphs;
    return pool;
  }

  void release_graph(Pool& pool) {
    Locked locked(state_lock());
    --pool.graphs;
    shrink(pool);
  }

  // A tensor of a later capture may lie where this one had a temporary. Here each of them does.
  void overwrite_later_tensors(const Capture& replayed) {
    Locked locked(state_lock());
    for (const auto& [host, capture] : replayed.pool->capture_of_tensor)
      if (capture > replayed.number) fill_with_nan(*host);
  }

  c10::DataPtr allocate(size_t size) override {
    if (!current_capture()) check_room(size, current_device);
    return adopt(c10::Storage(c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator()), cuda(-1));
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    Locked locked(state_lock());
    std::erase_if(pools_, [](const auto& entry) { return !entry.second->graphs && !entry.second->allocated; });
  }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    return {capacity() - std::min<size_t>(capacity(), usage_[index].reserved.current), capacity()};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    c10::CachingDeviceAllocator::DeviceStats stats;
    // Only the pools of graphs reserve more than is allocated. Entry 0 is the sum over the pools.
    stats.allocation[0] = stats.segment[0] = stats.active[0] = usage_[index].blocks;
    stats.allocated_bytes[0] = stats.active_bytes[0] = usage_[index].bytes;
    stats.reserved_bytes[0] = usage_[index].reserved;
    stats.num_ooms = usage_[index].failures;
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    usage_[index].bytes.reset_peak();
    usage_[index].reserved.reset_peak();
    usage_[index].blocks.reset_peak();
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    Locked locked(state_lock());
    usage_[index].bytes.reset_accumulated();
    usage_[index].reserved.reset_accumulated();
    usage_[index].blocks.reset_accumulated();
    usage_[index].failures = 0;
  }

 private:
  struct Usage {
    c10::CachingAllocator::Stat bytes, reserved, blocks;
    int64_t failures = 0;
  };

  // One allocation, which is counted for as long as it lives.
  struct Block {
    DeviceMemory& memory;
    c10::Storage host;
    c10::DeviceIndex index;
    size_t size = (host.nbytes() + 511) / 512 * 512;  // CUDA's allocator rounds up in the same way
    std::shared_ptr<Pool> pool;

    Block(DeviceMemory& memory, c10::Storage bytes, c10::DeviceIndex index, const Capture* capture)
        : memory(memory), host(std::move(bytes)), index(index), pool(capture ? capture->pool : nullptr) {
      const size_t more = size - std::min(size, pool ? pool->reserved - pool->allocated : 0);
      memory.check_room(more, index);
      memory.usage_[index].reserved.increase(more);
      memory.usage_[index].bytes.increase(size);
      memory.usage_[index].blocks.increase(1);
      if (!pool) return;
      pool->reserved += more, pool->allocated += size;
      const auto free = pool->free_by_size.lower_bound(host.nbytes());
      if (free != pool->free_by_size.end() && free->first <= 2 * size) host = pool->free_by_size.extract(free).mapped();
      pool->capture_of_tensor[&host] = capture->number;
      fill_with_nan(host);
    }
    ~Block() {
      Locked locked(state_lock());
      memory.usage_[index].reserved.decrease(pool ? 0 : size);
      memory.usage_[index].bytes.decrease(size);
      memory.usage_[index].blocks.decrease(1);
      if (!pool) return;
      pool->allocated -= size;
      pool->capture_of_tensor.erase(&host);
      pool->free_by_size.emplace(host.nbytes(), host);
      memory.shrink(*pool);
    }
  };

  static std::unordered_multimap<const void*, std::shared_ptr<Block>>& blocks() {
    static auto* by_address = new std::unordered_multimap<const void*, std::shared_ptr<Block>>;
    return *by_address;
  }

  static void fill_with_nan(const c10::Storage& host) { memset(host.mutable_data(), 0xff, host.nbytes()); }  // or -1

  // A pool without graphs keeps nothing that is free.
  void shrink(Pool& pool) {
    if (pool.graphs > 0) return;
    pool.free_by_size.clear();
    usage_[pool.index].reserved.decrease(std::exchange(pool.reserved, pool.allocated) - pool.allocated);
  }

  void check_room(size_t size, c10::DeviceIndex index) {
    using c10::CachingAllocator::format_size;
    Locked locked(state_lock());
    const size_t limit = capacity() * fraction[index], used = usage_[index].reserved.current;
    if (size == 0 || used + size <= limit) return;
    ++usage_[index].failures;
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". Simulated GPU ", int(index),
                             " allows ", format_size(limit), ", of which ", format_size(used), " is allocated."));
  }

  Usage usage_[kMaxDevices];
  std::map<std::pair<c10::DeviceIndex, int64_t>, std::shared_ptr<Pool>> pools_;
};

class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    auto* block = new Block(*this, size);
    if (const auto capture = current_capture()) capture->own_pinned_memory.insert(block->host.get());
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
