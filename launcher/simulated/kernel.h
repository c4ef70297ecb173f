// The one kernel behind every op on a simulated GPU. It checks devices as CUDA does, counts, and runs the CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/adaption.h>

#include "copies.h"
#include "generator.h"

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
// The names of ops whose CUDA kernels check their input's values with an assert begin with one of these.
inline const Names kAsserts = {"nll_loss",  "binary_cross_entropy", "multi_margin_loss", "multilabel_margin_loss",
                               "index",     "_index_put_impl_",     "gather",            "scatter",
                               "take",      "put",                  "embedding",         "_embedding_bag",
                               "bernoulli", "multinomial",          "_assert_async"};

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
    asserts_ = std::ranges::any_of(kAsserts, [&](const auto& start) { return name_.starts_with(start); });
    adds_in_fp32_ = kAddInFp32.count(name_) && !schema.is_mutable();
    for (size_t place = 0; place < schema.arguments().size(); ++place) {
      const auto& argument = schema.arguments()[place];
      if (argument.name() == "generator") generator_place_ = place;
      // The schemas of batch norm do not say that it writes to its statistics.
      if (is_written(argument) || argument.name().starts_with("running_")) written_places_.push_back(place);
    }
    // CUDA's kernels for lists of tensors write through read-only pointers, which leaves the mark of copy-on-write.
    if (name_.starts_with("_foreach_")) written_places_.clear();
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    TORCH_CHECK(!is_forked_copy,
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
                "'spawn' start method");
    // Autograd and autocast have had their turn, and must not see the ops that the CPU kernel calls.
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    Stack values = torch::jit::pop(*stack, op.schema().arguments().size());
    if (name_ == "copy_" && values[0].toTensor().is_cuda() != values[1].toTensor().is_cuda()) {
      copy_across(values[0].toTensor(), values[1].toTensor(), values[2].toBool());
      return stack->push_back(values[0]);
    }
    const auto device = common_device(op.schema(), values);
    for (const size_t place : written_places_) map_tensors(values[place], note_write);
    if (const auto capture = launches_ ? current_capture(device) : nullptr)
      return record(*capture, op, device, values, *stack);
    if (launches_) queue().launch();
    if (waits_for_device(values)) queue().synchronize(current_stream(device), true);

    const auto random = random_state(values, device);
    HostViews views;
    Stack results = to_host(views, values);
    try {
      run_on_host(op, results, random ? random->advance() : Draw());
    } catch (const c10::Error& error) {
      if (!may_be_assert(error)) throw;
      allocate_results(op, device, values, *stack);  // If other values fail too, the host would have seen the mistake.
      queue().fail_assert(name_, error.msg());
      return queue().after_launch();
    }
    return_to_device(views, results, device, *stack);
  }

 private:
  static bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

  bool may_be_assert(const c10::Error& error) const {
    return asserts_ && !dynamic_cast<const c10::OutOfMemoryError*>(&error);
  }

  static std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
    std::vector<at::Tensor> found;
    for (const auto& value : values)
      map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
    return found;
  }

  static Stack to_host(HostViews& views, Stack values) {
    for (auto& value : values) {
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      else if (value.isStorage()) value = views.to_host(value.toStorage());
      else value = map_tensors(value, [&](const at::Tensor& tensor) { return views.to_host(tensor); });
    }
    return values;
  }

  static void return_to_device(HostViews& views, const Stack& results, c10::Device device, Stack& stack) {
    views.write_back();
    for (const auto& value : results)
      stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) { return views.to_device(tensor, device); }));
  }

  // Null if the op draws no random numbers.
  std::shared_ptr<RandomState> random_state(const Stack& values, c10::Device device) const {
    if (!generator_place_ && name_ != "native_dropout") return nullptr;
    const bool is_given = generator_place_ && !values[*generator_place_].isNone();
    return DeviceGenerator::of(is_given ? values[*generator_place_].toGenerator() : default_generator(device.index())).state;
  }

  // A tensor on the host is passed to a kernel by value. So is a Python number, which nothing can change.
  static at::Tensor frozen(const at::Tensor& tensor) {
    return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : tensor;
  }

  // What the op does in a capture: it allocates its results, and adds a step that fills them.
  void record(Capture& capture, const c10::OperatorHandle& op, c10::Device device, Stack& values, Stack& stack) const {
    capture.check_whole();
    const auto inputs = tensors_in(values);
    if (name_ == "_foreach_copy_" && !std::ranges::all_of(inputs, &at::Tensor::is_cuda)) {
      for (size_t half = inputs.size() / 2, each = 0; each < half; ++each)
        inputs[each].copy_(inputs[half + each], values[2].toBool());
      return;
    }
    TORCH_CHECK(!takes_indices_ || fills_mask(values) || std::ranges::all_of(inputs, &at::Tensor::is_cuda),
                kUnpinnedInCapture);
    if (waits_for_device(values)) queue().synchronize(current_stream(device));
    TORCH_CHECK_NOT_IMPLEMENTED(!is_sparse(op, values), "A simulated GPU cannot capture ops on sparse tensors.");
    const auto random = random_state(values, device);
    const uint64_t offset = random ? random->advance().offset : 0;
    allocate_results(op, device, values, stack);

    for (auto& value : values) value = map_tensors(value, frozen);
    HostViews views(HostViews::kAddresses);
    Stack arguments = to_host(views, values);
    std::vector<c10::Storage> targets;  // null for a result that is an argument
    for (const auto& result : tensors_in(torch::jit::last(stack, op.schema().returns().size())))
      targets.push_back(result.is_cuda() && !views.has_view_of(result.storage()) ? views.to_host(result.storage())
                                                                                 : c10::Storage());
    capture.add(current_stream(device), [this, op, arguments, targets, random, offset] {
      Stack results = arguments;
      try {
        run_on_host(op, results, random ? Draw{random->seed, random->offset_at_replay + offset} : Draw());
      } catch (const c10::Error& error) {
        if (!may_be_assert(error)) throw;
        return queue().fail_assert(name_, error.msg());
      }
      const auto computed = tensors_in(results);
      for (size_t each = 0; each < targets.size(); ++each) {
        if (!targets[each]) continue;
        const auto& bytes = computed.at(each).storage();
        TORCH_CHECK(bytes.nbytes() == targets[each].nbytes(), "The size of the result of ", name_,
                    " has changed since the capture.");
        if (bytes.data()) memcpy(targets[each].mutable_data(), bytes.data(), bytes.nbytes());
      }
    });
  }

  // Runs the CPU kernel on zeros, since the real inputs may hold anything. Some kernels refuse zeros, and get ones.
  void allocate_results(const c10::OperatorHandle& op, c10::Device device, const Stack& values, Stack& stack) const {
    HostViews views(HostViews::kZeros);
    Stack results = to_host(views, values);
    if (name_ == "repeat_interleave") results[0].toTensor().slice(0, 0, 1).fill_(values.back().toInt());
    try {
      run_on_host(op, results, Draw());
    } catch (const c10::Error&) {
      for (const auto& tensor : tensors_in(values))
        if (tensor.is_cuda()) views.to_host(tensor).fill_(1);
      run_on_host(op, results = to_host(views, values), Draw());
    }
    return_to_device(views, results, device, stack);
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
    return tensor.dim() == 0 && !is_written(argument) && name_ != "cat";
  }

  // Whether an op that takes indices is `x[mask] = number`.
  bool fills_mask(const Stack& values) const {
    if (name_ == "index" || !values[2].toTensor().is_cpu() || values[1].toListRef().size() != 1) return false;
    return std::ranges::any_of(tensors_in(values[1]),
                               [](const auto& index) { return index.is_cuda() && index.dtype() == c10::kBool; });
  }

  bool waits_for_device(const Stack& values) const {
    if (name_ == "repeat_interleave") return values.back().isNone();  // unless it is told the size of its output
    if (!takes_indices_) return syncs_;
    // A mask has to be counted first, and indices on the host have to be copied. `x[mask] = number` needs neither.
    const auto waits = [](const at::Tensor& index) { return index.is_cpu() || index.dtype() == c10::kBool; };
    return !fills_mask(values) && std::ranges::any_of(tensors_in(values[1]), waits);
  }

  static bool is_sparse(const c10::OperatorHandle& op, const Stack& values) {
    for (size_t place = 0; place < values.size(); ++place) {
      const auto& value = values[place];
      if (value.isInt() && op.schema().arguments()[place].name() == "layout" && value.toLayout() == c10::kSparse)
        return true;
      if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_sparse()) return true;
      if (value.isTensorList() && std::ranges::any_of(tensors_in(value), &at::Tensor::is_sparse)) return true;
    }
    return false;
  }

  // Replaces the arguments by the results. Where CUDA's kernel differs from the CPU's, it does what CUDA's does.
  void run_on_host(const c10::OperatorHandle& op, Stack& values, Draw draw) const try {
    if (name_ == "native_dropout") return dropout(values, draw);
    if (generator_place_) values[*generator_place_] = draw.on_host();
    const auto result_dtype = widen(values);
    op.redispatchBoxed(c10::DispatchKeySet(is_sparse(op, values) ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU),
                       &values);
    for (auto& value : values)
      if (result_dtype) value = map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(*result_dtype); });
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate memory") == std::string::npos,
                     "CUDA out of memory. The host, whose memory the simulated GPU uses, says: ", error.msg());
    throw;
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
  static void dropout(Stack& values, Draw draw) {
    const auto input = values[0].toTensor();
    const double keep = values[2].toOptional<bool>().value_or(true) ? 1 - values[1].toDouble() : 1;
    const auto mask = at::empty_like(input, c10::kBool).bernoulli_(keep, draw.on_host(input.element_size()));
    values = {input.mul(mask).mul_(keep > 0 ? 1 / keep : 0), mask};
  }

  const std::string name_;
  bool launches_, syncs_, takes_indices_, is_pointwise_, asserts_, adds_in_fp32_;
  std::optional<size_t> generator_place_;
  std::vector<size_t> written_places_;
};

}  // namespace simulated
