// What stands behind torch.cuda.CUDAGraph.
#pragma once

#include "generator.h"
#include "memory.h"

namespace simulated {

class Graph {
 public:
  ~Graph() { reset(); }

  void register_generator(const at::Generator& generator) {
    TORCH_CHECK(!current_capture(), "Cannot register the state during capturing stage.");
    offset_steps_.try_emplace(DeviceGenerator::of(generator).state);
  }

  void begin(int64_t pool, CaptureMode mode) {
    static std::atomic<int64_t> captures{0};
    TORCH_CHECK(!captured_,
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance.");
    TORCH_CHECK(current_stream() != 0,
                "CUDA graphs must be captured on a non-default stream. (However, after capture, it's ok to replay them "
                "on the default stream.)");
    TORCH_CHECK(!any_capture(), "CUDA error: another capture is underway in this process");
    register_generator(default_generator(-1));
    Locked locked(state_lock());
    capture_slot().reset(new Capture{++captures, mode, current_stream(), device_memory().begin_capture(pool)});
    underway_ = capture_slot();
    for (auto& [state, step] : offset_steps_) state->is_capturing = true, state->offset_in_graph = 0;
  }

  // As in torch 2.11, a failure leaves the generators and the pool as they are during a capture.
  void end() {
    TORCH_CHECK(underway_ && underway_->first_stream == current_stream(),
                "Capture must end on the same stream it began on.");
    const auto capture = std::move(underway_);
    Locked locked(state_lock());
    capture_slot().reset();
    capture->check_whole();
    for (auto& [stream, counts] : capture->streams)
      TORCH_CHECK(capture->streams[capture->first_stream][stream] == counts[stream],
                  "CUDA error: capturing stream has unjoined work");
    for (auto& [state, step] : offset_steps_) state->is_capturing = false, step = state->offset_in_graph;
    capture->pool->is_capturing = false;
    captured_ = capture;
  }

  void replay() {
    TORCH_CHECK(captured_, "Called CUDAGraph::replay without a preceding successful capture.");
    TORCH_CHECK(!current_capture(), "Cannot prepare for replay during capturing stage.");
    std::vector<std::shared_ptr<void>> held;
    for (const auto& needed : captured_->needs)
      TORCH_CHECK(held.emplace_back(needed.lock()), kUsesFreedMemory);
    queue().launch();
    for (auto& [state, step] : offset_steps_) state->offset_at_replay = state->offset, state->offset += step;
    device_memory().overwrite_later_tensors(*captured_);
    const Unobserved unobserved;
    for (const auto& step : captured_->steps) step();
    queue().after_launch();
  }

  void reset() {
    offset_steps_.clear();
    if (!captured_) return;
    if (const auto other = any_capture(); other && !other->allows_unsafe_call()) other->is_broken = true;
    device_memory().release_graph(*std::exchange(captured_, nullptr)->pool);
  }

 private:
  std::shared_ptr<Capture> underway_, captured_;
  std::map<std::shared_ptr<RandomState>, uint64_t> offset_steps_;  // how far a replay advances each generator
};

}  // namespace simulated
