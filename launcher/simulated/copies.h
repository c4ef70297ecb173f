// Copies between the host and the device.
#pragma once

#include <ATen/ops/empty_like.h>

#include "host_views.h"

namespace simulated {

inline const char* const kUnpinnedInCapture =
    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. Please use "
    "tensor.pin_memory() or allocate the tensor with pin_memory=True.";

// Both are CPU tensors: one of the host, and a view of device memory.
inline void copy_without_sync(c10::StreamId stream, const at::Tensor& host, const at::Tensor& view, bool to_host) {
  if (to_host) return queue().copy_later(stream, host, at::empty_like(host).copy_(view));
  queue().finish_copies_to(host);
  view.copy_(host);
}

// Each replay reads or writes the pinned memory anew. The graph keeps it alive only if the capture has allocated it.
inline void capture_copy(Capture& capture, const at::Tensor& host, const at::Tensor& on_device, bool to_host) {
  const auto own = capture.own_pinned_memory.count(host.storage().data()) ? host.storage() : c10::Storage();
  capture.add(current_stream(on_device.device()),
              [own, to_host, memory = host.storage().getWeakStorageImpl(), dtype = host.dtype(), sizes = host.sizes().vec(),
               strides = host.strides().vec(), offset = host.storage_offset(),
               view = HostViews(HostViews::kAddresses).to_host(on_device)] {
                c10::Storage storage(memory.lock());
                TORCH_CHECK(storage, kUsesFreedMemory);
                const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
                const at::Tensor host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), cpu, dtype);
                host.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
                copy_without_sync(current_stream(), host, view, to_host);
              });
}

inline void copy_across(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return;
  const bool to_host = source.is_cuda();
  const auto &host = to_host ? target : source, &on_device = to_host ? source : target;
  const auto stream = current_stream(on_device.device());
  const auto capture = capture_of(stream);
  TORCH_CHECK(!capture || (!host.is_sparse() && pinned_memory().holds(host.storage().data())), kUnpinnedInCapture);
  if (!capture) queue().launch();
  if (!non_blocking) queue().synchronize(stream, to_host);
  if (!to_host) note_write(target);
  if (capture) return capture_copy(*capture, host, on_device, to_host);
  HostViews views;
  if (source.is_sparse() || (to_host && !non_blocking)) views.to_host(target).copy_(views.to_host(source));
  else copy_without_sync(stream, host, views.to_host(on_device), to_host);
  views.write_back();
}

}  // namespace simulated
