// Gives a CPU build of torch what libtorch_cuda would: hooks, a device guard, an allocator, and a kernel for each op.
// It must be loaded before `import torch`, which looks the hooks up only once.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "graph.h"
#include "kernel.h"
#include "work.h"

using namespace simulated;

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return started && !is_forked_copy; }
  std::string showConfig() const override { return "  - Simulated GPUs, without CUDA\n"; }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex current_device() const override { return simulated::current_device; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  bool isPinnedPtr(const void* address) const override { return pinned_memory().holds(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory(); }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory(); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<DeviceGenerator>(index); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, simulated::DeviceGuard);

namespace c10d {
// DDP asserts that each device type has a timer for its statistics.
struct SimulatedTimer : Timer {
  explicit SimulatedTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, SimulatedTimer)
}  // namespace c10d

// Other composite ops keep torch's own code, which calls the ops that have a kernel here.
static bool needs_kernel(const c10::OperatorHandle& op) {
  static const Names chooses_by_device = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  const auto& name = op.schema().name();
  if (name == "aten::_pin_memory" || name == "aten::is_pinned" || name == "aten::_to_copy") return false;
  const bool is_one_launch =
      name.starts_with("aten::_foreach_") && op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
  const bool chooses = chooses_by_device.count(name) && op.schema().overload_name().empty();
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || is_one_launch || chooses;
}

TORCH_LIBRARY_FRAGMENT(aten, library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    const auto add = [&](c10::DispatchKey key) {
      auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op));
      library.impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
    };
    if (needs_kernel(*op)) add(c10::DispatchKey::CUDA);
    if (op->hasKernelForDispatchKey(c10::DispatchKey::SparseCPU)) add(c10::DispatchKey::SparseCUDA);
  }
  c10::SetAllocator(c10::kCUDA, &device_memory());
  pthread_atfork([] { state_lock().lock(); }, [] { state_lock().unlock(); },
                 [] { is_forked_copy = started.load(), new (&state_lock()) std::recursive_mutex; });
}

// What the Python half calls with tensors and other objects of torch.
TORCH_LIBRARY(simulated, library) {
  using Work = c10::intrusive_ptr<c10d::Work>;
  library.def("default_generator(int index) -> Generator?",
              [](int64_t index) -> std::optional<at::Generator> { return default_generator(index); });
  library.def("host_view(Tensor tensor) -> Tensor", [](const at::Tensor& tensor) {
    TORCH_CHECK_NOT_IMPLEMENTED(!current_capture(), "A simulated GPU cannot capture collectives.");
    queue().report_failure();  // A GPU that has failed never joins the other ranks.
    Queue::sleep_until(queue().end(current_stream()).time);  // a collective starts when the work before it is done
    return HostViews().to_host(note_write(tensor));
  });
  library.def("register_generator(int graph, Generator? generator) -> ()",
              [](int64_t graph, std::optional<at::Generator> generator) {
                reinterpret_cast<Graph*>(graph)->register_generator(generator.value());
              });
  library.def("resize_storage(Storage storage, int size) -> ()", [](c10::Storage storage, int64_t size) {
    const c10::DeviceGuard current(storage.device());
    TORCH_CHECK_NOT_IMPLEMENTED(!current_capture(), "A simulated GPU cannot capture the resizing of a storage.");
    auto bytes = device_memory().allocate(size);
    if (size && storage.nbytes()) memcpy(bytes.get(), storage.data(), std::min<size_t>(size, storage.nbytes()));
    storage.set_data_ptr(std::move(bytes));
    storage.set_nbytes(size);
  });
  library.def("device_work", [](Work gloo, std::vector<at::Tensor> results, double nccl_timeout) -> Work {
    return c10::make_intrusive<DeviceWork>(std::move(gloo), std::move(results), nccl_timeout);
  });
}

// The message of the error that `action` throws, or null. An exception cannot pass through ctypes.
static const char* error_of(const std::function<void()>& action) try {
  return action(), nullptr;
} catch (const std::exception& error) {
  static thread_local std::string message;
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  return (message = of_torch ? of_torch->msg() : error.what()).c_str();
}

// What it calls with plain numbers, through ctypes. These do not pass through the dispatcher and its modes.
extern "C" {
void start() {
  started = true;
  const char* blocking = getenv("CUDA_LAUNCH_BLOCKING");
  queue().launches_block = blocking && atoi(blocking);
  at::globalContext().lazyInitDevice(c10::kCUDA);  // Until then, torch takes no memory for pinned.
}
int is_in_bad_fork() { return is_forked_copy; }
int count_devices() { return device_count(); }
int64_t count_launches() { return queue().launches; }
int64_t count_syncs() { return queue().syncs; }
void call_on_sync(void (*notify)()) { queue().on_sync = notify; }
int get_sync_debug_mode() { return queue().sync_debug_mode; }
void set_sync_debug_mode(int mode) { queue().sync_debug_mode = mode; }
int pin(const char* start, size_t size, int) { return pinned_memory().add(start, size), 0; }
int unpin(const char* start) { return pinned_memory().remove(start), 0; }
const char* keep_busy(double seconds) {
  const auto sleep = [=] { queue().keep_busy_until(current_stream(), queue().end(current_stream()).time + seconds); };
  return error_of([&] { run_or_capture(current_stream(), sleep); });
}
void set_event_is_external(int is_external) { event_is_external = is_external; }
int is_capturing() { return current_capture() != nullptr; }
void empty_cache() { device_memory().emptyCache({}); }
Graph* new_graph() { return new Graph; }
void delete_graph(Graph* graph) { delete graph; }
const char* begin_capture(Graph* graph, int pool, CaptureMode mode) { return error_of([=] { graph->begin(pool, mode); }); }
const char* end_capture(Graph* graph) { return error_of([=] { graph->end(); }); }
const char* replay_graph(Graph* graph) { return error_of([=] { graph->replay(); }); }
void reset_graph(Graph* graph) { graph->reset(); }
double get_memory_fraction(int index) { return device_memory().fraction[index]; }
void set_memory_fraction(double fraction, int index) { device_memory().fraction[index] = fraction; }
}
