// The one kernel behind every op on a simulated GPU. It checks devices as CUDA does, counts, and runs the CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/adaption.h>
#include <ATen/ops/empty_like.h>

#include <set>

#include "generator.h"
#include "host_views.h"

namespace simulated {

using Names = std::set<std::string>;
using Stack = torch::jit::Stack;

// Ops that only allocate or describe memory, and so launch nothing.
inline const Names kNoLaunch = {"empty",     "empty_strided", "resize_", "set_",       "is_set_to",
                                "sparse_dim", "dense_dim",     "_nnz",    "is_coalesced"};
// Ops that wait for the device although torch does not tag their result as dependent on the data.
inline const Names kOtherSyncs = {"unique_dim", "unique_consecutive", "unique_dim_consecutive", "_unique", "_to_sparse"};
// Tensor cores multiply 16-bit inputs and add in fp32. That is also far faster than the 16-bit kernels of most CPUs.
inline const Names kAddInFp32 = {"mm", "addmm", "bmm",         "baddbmm",             "addbmm",
                                 "mv", "addmv", "convolution", "convolution_backward"};

// CUDA does not survive a fork. `started` is set by torch.cuda's initialization.
inline std::atomic<bool> started{false}, is_forked_copy{false};

class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op) : name_(op.schema().name().substr(strlen("aten::"))) {
    const auto& schema = op.schema();
    const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() && !schema.is_mutable();
    launches_ = !is_view && !kNoLaunch.count(name_);
    takes_indices_ = name_ == "index" || name_ == "_index_put_impl_";
    syncs_ = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
             kOtherSyncs.count(name_);
    is_pointwise_ = op.hasTag(at::Tag::pointwise);
    adds_in_fp32_ = kAddInFp32.count(name_) && !schema.is_mutable();
    for (size_t place = 0; place < schema.arguments().size(); ++place)
      if (schema.arguments()[place].name() == "generator") generator_place_ = place;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    TORCH_CHECK(!is_forked_copy,
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
                "'spawn' start method");
    // Autograd and autocast have had their turn, and must not see the ops that the CPU kernel calls.
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    Stack values = torch::jit::pop(*stack, op.schema().arguments().size());
    if (name_ == "copy_" && copy_across(values[0].toTensor(), values[1].toTensor(), values[2].toBool())) {
      stack->push_back(values[0]);
      return;
    }
    const auto device = common_device(op.schema(), values);
    queue().launches += launches_;
    if (waits_for_device(values)) queue().synchronize();

    HostViews views;
    for (auto& value : values) {
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      else if (value.isStorage()) value = views.to_host(value.toStorage());
      else value = map_tensors(value, [&](const at::Tensor& tensor) { return views.to_host(tensor); });
    }
    if (generator_place_) values[*generator_place_] = host_generator(values[*generator_place_], device);
    try {
      run_on_host(op, device, values);
    } catch (const c10::Error& error) {
      TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate memory") == std::string::npos,
                       "CUDA out of memory. The host, whose memory the simulated GPU uses, says: ", error.msg());
      throw;
    }
    views.write_back();
    for (const auto& value : values)
      stack->push_back(map_tensors(value, [&](const at::Tensor& tensor) { return views.to_device(tensor, device); }));
  }

 private:
  // A copy between the host and the device. Returns false for any other.
  static bool copy_across(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
    if (target.is_cuda() == source.is_cuda()) return false;
    if (target.numel() == 0) return true;
    HostViews views;
    ++queue().launches;
    if (!non_blocking) queue().synchronize();
    if (non_blocking && source.is_cuda() && !source.is_sparse()) {
      queue().copy_later(target, at::empty_like(target).copy_(views.to_host(source)));
    } else {
      if (!source.is_sparse()) queue().finish_copies_to(source);
      views.to_host(target).copy_(views.to_host(source));
      views.write_back();
    }
    return true;
  }

  c10::Device common_device(const c10::FunctionSchema& schema, const Stack& values) const {
    std::optional<c10::Device> device;
    for (const auto& value : values) {
      if (value.isDevice() && !device) device = cuda(value.toDevice().index());
      map_tensors(value, [&](const at::Tensor& tensor) {
        if (tensor.is_cuda() && !device) device = tensor.device();
        return tensor;
      });
    }
    if (name_ == "copy_" || name_ == "_foreach_copy_") return *device;
    for (size_t place = 0; device && place < values.size(); ++place) {
      const auto& argument = schema.arguments()[place];
      map_tensors(values[place], [&](const at::Tensor& tensor) {
        if (tensor.device() == *device || (tensor.is_cpu() && may_be_on_host(argument, tensor))) return tensor;
        TORCH_CHECK(!takes_indices_ || place != 0,
                    "indices should be either on cpu or on the same device as the indexed tensor (", tensor.device(), ")");
        TORCH_CHECK(!is_pointwise_, "Expected all tensors to be on the same device, but found at least two devices, ",
                    *device, " and ", tensor.device(), "!");
        c10::impl::common_device_check_failure(*device, tensor, ("wrapper_CUDA_" + name_).c_str(),
                                               argument.name().c_str());
        return tensor;
      });
    }
    return device.value_or(cuda(-1));
  }

  bool may_be_on_host(const c10::Argument& argument, const at::Tensor& tensor) const {
    if (argument.name() == "indices") return takes_indices_;
    if (argument.name().ends_with("_lengths") || argument.name() == "scalars") return true;
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    return tensor.dim() == 0 && !is_written && name_ != "cat";
  }

  bool waits_for_device(const Stack& values) const {
    if (name_ == "repeat_interleave") return values.back().isNone();  // unless it is told the size of its output
    if (!takes_indices_) return syncs_;
    // A mask has to be counted first, and indices on the host have to be copied. `x[mask] = number` needs neither.
    const bool fills = name_ != "index" && values[2].toTensor().is_cpu() && values[1].toListRef().size() == 1;
    bool waits = false;
    map_tensors(values[1], [&](const at::Tensor& index) {
      waits |= index.is_cpu() || (index.scalar_type() == c10::kBool && !fills);
      return index;
    });
    return waits;
  }

  // Replaces the arguments by the results. Where CUDA's kernel differs from the CPU's, it does what CUDA's does.
  void run_on_host(const c10::OperatorHandle& op, c10::Device device, Stack& values) const {
    if (name_ == "native_dropout") return dropout(device, values);
    const auto result_dtype = widen(values);
    bool is_sparse = false;
    for (size_t place = 0; place < values.size(); ++place) {
      const auto& value = values[place];
      is_sparse |= op.schema().arguments()[place].name() == "layout" && value.isInt() && value.toLayout() == c10::kSparse;
      if (value.isTensor() || value.isTensorList())
        map_tensors(value, [&](const at::Tensor& tensor) { return is_sparse |= tensor.is_sparse(), tensor; });
    }
    op.redispatchBoxed(c10::DispatchKeySet(is_sparse ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU), &values);
    for (auto& value : values)
      if (result_dtype) value = map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(*result_dtype); });
  }

  // Turns 16-bit arguments into fp32 where CUDA computes in fp32. Returns the dtype to round the results to, if any.
  std::optional<c10::ScalarType> widen(Stack& values) const {
    if ((name_ == "_softmax" || name_ == "_log_softmax") && values[2].toBool()) {  // half_to_float
      values[0] = values[0].toTensor().to(c10::kFloat);
      values[2] = false;
      return std::nullopt;
    }
    if (name_.ends_with("softmax_backward_data") && values.size() == 4) {
      const auto input_dtype = values[3].toScalarType();
      values[3] = values[0].toTensor().scalar_type();
      return input_dtype;
    }
    if (!adds_in_fp32_) return std::nullopt;
    const auto dtype = values[0].toTensor().scalar_type();
    const auto differs = [&](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() != dtype;
    };
    // The CPU kernel refuses mixed dtypes, as CUDA's does.
    if ((dtype != c10::kHalf && dtype != c10::kBFloat16) || std::any_of(values.begin(), values.end(), differs))
      return std::nullopt;
    for (auto& value : values) value = map_tensors(value, [](const at::Tensor& tensor) { return tensor.to(c10::kFloat); });
    return dtype;
  }

  // CUDA deals its random numbers by the size of an element, so one seed gives other masks in fp16 than in fp32.
  static void dropout(c10::Device device, Stack& values) {
    const auto input = values[0].toTensor();
    const double keep = values[2].toOptional<bool>().value_or(true) ? 1 - values[1].toDouble() : 1;
    const auto generator = host_generator({}, device, input.element_size());
    const auto mask = at::empty_like(input, c10::kBool).bernoulli_(keep, generator);
    values = {input.mul(mask).mul_(keep > 0 ? 1 / keep : 0), mask};
  }

  const std::string name_;
  bool launches_, syncs_, takes_indices_, is_pointwise_, adds_in_fp32_;
  std::optional<size_t> generator_place_;
};

}  // namespace simulated
