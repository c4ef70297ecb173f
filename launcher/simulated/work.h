// The handle of a collective on device tensors, which gloo carries out on their host views.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "queue.h"

namespace simulated {

class DeviceWork : public c10d::Work {
 public:
  // `nccl_timeout` is in seconds, and 0 if the user asked for gloo itself.
  DeviceWork(c10::intrusive_ptr<c10d::Work> gloo, std::vector<at::Tensor> results, double nccl_timeout)
      : gloo_(std::move(gloo)), results_(std::move(results)), deadline_(nccl_timeout ? now() + nccl_timeout : 0) {}

  bool isCompleted() override { return gloo_->isCompleted(); }
  int sourceRank() const override { return gloo_->sourceRank(); }
  std::vector<at::Tensor> result() override { return results_; }

  bool wait(std::chrono::milliseconds timeout) override {
    try {
      return gloo_->wait(timeout);
    } catch (const std::exception& error) {
      fail_as_nccl(deadline_, error.what());
      throw;
    }
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto give_results = [results = results_, deadline = deadline_](c10::ivalue::Future& gloo) {
      if (gloo.hasError()) fail_as_nccl(deadline, gloo.tryRetrieveErrorMessage());
      gloo.value();  // raises gloo's error, if there is one
      return c10::IValue(results);
    };
    return gloo_->getFuture()->then(give_results, c10::ListType::ofTensors());
  }

 private:
  // gloo notices at once that a rank is gone. NCCL may never notice, until its watchdog aborts the process.
  static void fail_as_nccl(double deadline, const std::string& error) {
    const bool rank_is_gone = error.find("gloo/transport") != std::string::npos || error.find("Connection") != std::string::npos;
    if (!deadline || !rank_is_gone) return;
    Queue::sleep_until(deadline);
    fprintf(stderr, "Simulated NCCL: Watchdog caught collective operation timeout. %s\n", error.c_str());
    std::abort();
  }

  const c10::intrusive_ptr<c10d::Work> gloo_;
  const std::vector<at::Tensor> results_;
  const double deadline_;
};

}  // namespace simulated
