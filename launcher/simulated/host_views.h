// CPU tensors over the memory of device tensors, so that torch's CPU kernels can do the arithmetic.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/ivalue.h>
#include <c10/core/DeviceGuard.h>

#include <unordered_map>

#include "memory.h"

namespace simulated {

// Applies `change` to each tensor in an argument or a result, which may be a list.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const auto& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

// Removes the mark of copy-on-write, as a CUDA kernel does for each tensor that it writes to.
inline const at::Tensor& note_write(const at::Tensor& tensor) {
  if (tensor.is_cuda() && tensor.has_storage()) tensor.storage().mutable_data();
  return tensor;
}

// The views of one call. Tensors that share memory on the device share it on the host too, and the reverse.
class HostViews {
 public:
  enum Memory {
    kShared,     // that of the device, which the views keep alive
    kAddresses,  // the same, but only by its address, as a captured kernel has it
    kZeros       // other memory, to learn the shapes of an op's results without computing them
  };

  explicit HostViews(Memory memory = kShared) : memory_(memory) {}

  bool has_view_of(const c10::Storage& storage) const { return host_storages_.count(storage.unsafeGetStorageImpl()); }

  c10::Storage to_host(const c10::Storage& storage) {
    auto& host = host_storages_[storage.unsafeGetStorageImpl()];
    if (!host) {
      host = {c10::Storage::use_byte_size_t(), storage.nbytes(), bytes_for(storage), c10::GetCPUAllocator(), true};
      device_storages_[host.unsafeGetStorageImpl()] = storage;
    }
    return host;
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    if (!tensor.is_cuda()) {
      originals_[tensor.unsafeGetTensorImpl()] = tensor;
      return tensor;
    }
    auto& view = views_[tensor.unsafeGetTensorImpl()];
    if (!view.defined()) {
      view = mirror(tensor, c10::kCPU);
      originals_[view.unsafeGetTensorImpl()] = tensor;
    }
    return view;
  }

  // An argument comes back as the tensor that it was, and a new tensor becomes one on `device`.
  at::Tensor to_device(const at::Tensor& tensor, c10::Device device) {
    const auto original = originals_.find(tensor.unsafeGetTensorImpl());
    return original != originals_.end() ? original->second : mirror(tensor, device);
  }

  // `resize_`, `set_` and `out=` change the shape or the memory of a view. This makes the same change on the device.
  void write_back() {
    for (auto& [impl, host] : host_storages_) {
      if ((memory_ == kZeros || impl->data() == host.data()) && impl->nbytes() == host.nbytes()) continue;
      auto bytes = device_memory().adopt(host, impl->device());
      if (const auto capture = current_capture(impl->device()); capture && memory_ == kShared && impl->nbytes())
        capture->add(current_stream(impl->device()),
                     std::bind(memcpy, bytes.get(), device_memory().address_for(*capture, *impl),
                               std::min(impl->nbytes(), host.nbytes())));
      impl->set_data_ptr(std::move(bytes));
      impl->set_nbytes(host.nbytes());
    }
    for (auto& [impl, view] : views_) copy_layout(view, originals_[view.unsafeGetTensorImpl()]);
  }

 private:
  c10::DataPtr bytes_for(const c10::Storage& storage) const {
    if (memory_ == kShared) return borrow(const_cast<void*>(storage.data()), new c10::Storage(storage), c10::kCPU);
    if (memory_ == kAddresses)
      return {device_memory().address_for(*any_capture(), *storage.unsafeGetStorageImpl()), c10::kCPU};
    void* zeros = calloc(storage.nbytes(), 1);
    return {zeros, zeros, free, c10::kCPU};
  }

  c10::Storage to_device(const c10::Storage& host, c10::Device device) {
    auto& storage = device_storages_[host.unsafeGetStorageImpl()];
    if (!storage) {
      auto bytes = device_memory().adopt(host, device);
      storage = {c10::Storage::use_byte_size_t(), host.nbytes(), std::move(bytes), &device_memory(), true};
    }
    return storage;
  }

  c10::Storage storage_on(c10::Device side, const at::Tensor& tensor) {
    return side.is_cpu() ? to_host(tensor.storage()) : to_device(tensor.storage(), side);
  }

  // A tensor with the same memory and layout on the other side.
  at::Tensor mirror(const at::Tensor& tensor, c10::Device side) {
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_sparse() || (tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
                                                       !tensor.is_nested()),
                                "A simulated GPU has only dense tensors and sparse COO tensors.");
    c10::DispatchKeySet keys(c10::computeDispatchKey(tensor.scalar_type(), tensor.layout(), side));
    if (tensor._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
    const c10::OptionalDeviceGuard current(side);
    at::Tensor other = tensor.is_sparse()
                           ? at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype())
                           : at::detail::make_tensor<c10::TensorImpl>(storage_on(side, tensor), keys, tensor.dtype());
    other._set_conj(tensor.is_conj());
    other._set_neg(tensor.is_neg());
    copy_layout(tensor, other);
    return other;
  }

  void copy_layout(const at::Tensor& source, const at::Tensor& target) {
    const auto side = target.device();
    if (source.is_sparse()) {
      auto* from = static_cast<at::SparseTensorImpl*>(source.unsafeGetTensorImpl());
      auto* to = static_cast<at::SparseTensorImpl*>(target.unsafeGetTensorImpl());
      const bool may_change = to->allow_tensor_metadata_change();
      to->set_allow_tensor_metadata_change(true);
      to->raw_resize_(from->sparse_dim(), from->dense_dim(), source.sizes());
      to->set_indices_and_values_unsafe(mirror(from->indices(), side), mirror(from->values(), side));
      to->set_coalesced(from->coalesced());
      to->set_allow_tensor_metadata_change(may_change);
      return;
    }
    auto* impl = target.unsafeGetTensorImpl();
    if (auto storage = storage_on(side, source); !storage.is_alias_of(target.storage()))
      impl->set_storage_keep_dtype(std::move(storage));
    if (target.sizes() != source.sizes() || target.strides() != source.strides() ||
        target.storage_offset() != source.storage_offset())
      impl->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  }

  const Memory memory_;
  std::unordered_map<c10::StorageImpl*, c10::Storage> host_storages_, device_storages_;
  std::unordered_map<c10::TensorImpl*, at::Tensor> views_, originals_;
};

}  // namespace simulated
