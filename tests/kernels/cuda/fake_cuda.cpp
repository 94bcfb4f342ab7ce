// Autograd asks the CUDA runtime about devices and streams even for fake tensors, and fails where
// there is no GPU. This library answers for one idle device. Load it before importing torch, and
// call `install_idle_device` afterwards.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::Stream;

struct IdleDevice final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return Device(c10::kCUDA, 0); }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

}  // namespace

extern "C" void install_idle_device() {
  static IdleDevice device;
  c10::impl::DeviceGuardImplRegistrar registrar(c10::kCUDA, &device);
}

namespace at {

struct IdleHooks final : CUDAHooksInterface {
  explicit IdleHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, IdleHooks);

}  // namespace at
