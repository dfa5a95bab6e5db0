// CUDA devices for a CPU build of torch: their memory is the host's, and their kernels are the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

using namespace at;

// What this process knows of its devices. `native.py` mirrors it.
struct State {
  int64_t device_count;
  // In bytes, of all devices together.
  int64_t capacity, allocated, peak;
  // As CUDA's generator has them.
  uint64_t seed, offset;
  // Whether a kernel has failed an assertion, which ends the context.
  bool is_lost;
};

extern "C" {
State state;
}

namespace {

thread_local DeviceIndex current_index = 0;

Device current_device() { return Device(kCUDA, current_index); }

void require_context() { TORCH_CHECK(!state.is_lost, "CUDA error: device-side assert triggered"); }

class Memory final : public Allocator {
 public:
  DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return DataPtr(nullptr, current_device());
    std::lock_guard lock(mutex);
    const int64_t total = state.allocated + bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, total <= state.capacity, "CUDA out of memory. Tried to allocate ", bytes,
                     " bytes");
    auto* block = new Block{c10::GetCPUAllocator()->allocate(bytes), bytes};
    state.allocated = total;
    state.peak = std::max(state.peak, total);
    return DataPtr(block->memory.get(), block, &release, current_device());
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  struct Block {
    DataPtr memory;
    size_t bytes;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard lock(mutex);
    state.allocated -= block->bytes;
  }

  static inline std::mutex mutex;
} memory;

// Each device has one stream, and a kernel has ended when it returns.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  Device getDevice() const override { return current_device(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < state.device_count, "CUDA error: invalid device ordinal");
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = current_device();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : current_device());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override { require_context(); }
} guard;

struct Hooks final : CUDAHooksInterface {
  explicit Hooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return state.device_count > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return state.device_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

// DDP wants one for each kind of device.
struct Timer final : c10d::Timer {
  explicit Timer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

Tensor allocate(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(size, &memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor allocate_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard on(device);
  const DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &memory, keys, dtype_or_default(dtype));
}

const Tensor& resize_on_device(const Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat> format) {
  const c10::DeviceGuard on(tensor.device());
  return native::resize_(tensor, size, format);
}

Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor view = from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool) {
  require_context();
  if (to.numel() > 0) host_view(to).copy_(host_view(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  Tensor resized = to.resize_(from.sizes());
  return copy_into(resized, from, false);
}

void record_stream(Tensor&, Stream) {}

// As on CUDA, a scalar may be on the CPU, and so may the list of indices in `tensor[indices]`.
void require_one_device(const OperatorHandle& op, const torch::jit::Stack& stack) {
  std::optional<Device> first;
  const auto check = [&](const IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cpu() && tensor.dim() == 0) return;
    if (!first) first = tensor.device();
    TORCH_CHECK(tensor.device() == *first, "Expected all tensors to be on the same device, but ", op.schema().name(),
                " got ", *first, " and ", tensor.device());
  };
  for (const IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!argument.isTensorList()) check(argument);
    else for (const IValue& item : argument.toListRef()) check(item);
  }
}

// The numbers follow from the device's seed and offset, and the CPU's generator is left as it was.
void draw_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  Generator generator = at::detail::getDefaultCPUGenerator();
  const Tensor before = generator.get_state();
  const auto restore = c10::make_scope_exit([&] { generator.set_state(before); });
  generator.set_current_seed(c10::twang_mix64(c10::twang_mix64(state.seed) + state.offset));
  state.offset += 4;
  native::cpu_fallback(op, stack);
}

// A wrong dimension is found on the host. Only a kernel sees a wrong index.
bool is_about_an_index(std::string_view message) {
  const auto has = [&](std::string_view words) { return message.find(words) != message.npos; };
  return has("out of") && !has("Dimension out of range") && !has("out of memory");
}

void run_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  require_context();
  require_one_device(op, *stack);
  try {
    op.hasTag(Tag::nondeterministic_seeded) ? draw_on_cpu(op, stack) : native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    state.is_lost = is_about_an_index(error.msg());
    require_context();
    throw;
  }
}

const c10::AllocatorRegisterer<kCUDA> memory_registration(&memory);
const c10::impl::DeviceGuardImplRegistrar guard_registration(kCUDA, &guard);

}  // namespace

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks)
}

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, kCUDA, ::Timer)
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

// What makes, shares or moves memory cannot work on copies.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("resize_", resize_on_device);
  library.impl("copy_", copy_into);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", static_cast<Tensor (*)(const Tensor&, IntArrayRef)>(native::view));
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  library.impl("set_.source_Tensor", native::set_tensor_);
}

extern "C" {

int get_device() { return current_index; }

void set_device(int index) { current_index = index; }

// False if the memory does not suffice.
bool resize_storage(StorageImpl* storage, size_t bytes) {
  const c10::DeviceGuard on(storage->device());
  try {
    native::resize_bytes_cpu(storage, bytes);
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  if (bytes == 0) storage->set_data_ptr_noswap(memory.allocate(0));
  return true;
}
}
