// Between Python's tensors and the stable ABI's handles.
#pragma once

#include "python/direct/limited_api.h"

#include <dlfcn.h>

#include "ops/tensors.h"

namespace tilewright::direct {

// Cheaper than a Tensor, which counts its owners.
struct DeleteHandle {
  void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
};
using Handle = std::unique_ptr<AtenTensorOpaque, DeleteHandle>;

// False on other devices than ours, for lazy zeros, whose address is their offset from null, and for what may be a
// conjugated view. No operator takes wider complex numbers.
inline bool has_memory(const Handle& tensor) {
  int32_t device = 0, dtype = 0;
  int64_t offset = 0, elements = 0;
  const void* data = nullptr;
  aoti_torch_get_device_type(tensor.get(), &device);
  if (device != aoti_torch_device_type_cuda() && device != aoti_torch_device_type_cpu()) return false;
  if (aoti_torch_get_dtype(tensor.get(), &dtype) || aoti_torch_get_storage_offset(tensor.get(), &offset) ||
      aoti_torch_get_numel(tensor.get(), &elements) || torch_get_const_data_ptr(tensor.get(), &data))
    return false;
  if (dtype == aoti_torch_dtype_complex32()) return false;
  return elements == 0 || reinterpret_cast<uintptr_t>(data) > offset * aoti_torch_dtype_element_size(dtype);
}

// The stable ABI has both conversions from torch 2.14 on. In 2.11 to 2.13, which can no longer change, a Python tensor
// starts with the object that a handle points to, and libtorch_python exports the way back.
class TensorBridge {
 public:
  TensorBridge() {
    void* const library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
    from_python_ = reinterpret_cast<decltype(from_python_)>(dlsym(library, "torch_tensor_from_pyobject"));
    to_python_ = reinterpret_cast<decltype(to_python_)>(dlsym(library, "torch_tensor_to_pyobject"));
    wrap_ = reinterpret_cast<decltype(wrap_)>(dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE"));
    if (!to_python_ && !wrap_)
      throw std::runtime_error("tilewright: this torch has no way to return a tensor to Python");
  }

  Handle from_python(PyObject* tensor) const {
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(from_python_
                               ? from_python_(tensor, &handle)
                               : aoti_torch_new_tensor_handle(reinterpret_cast<AtenTensorHandle>(tensor + 1), &handle));
    return Handle(handle);
  }

  Owned to_python(Handle tensor) const {
    if (!to_python_) return owned(wrap_(tensor.get()));
    PyObject* result = nullptr;
    TORCH_ERROR_CODE_CHECK(to_python_(tensor.get(), nullptr, &result));
    return owned(result);
  }

 private:
  AOTITorchError (*from_python_)(PyObject*, AtenTensorHandle*);
  AOTITorchError (*to_python_)(AtenTensorHandle, void*, PyObject**);
  PyObject* (*wrap_)(AtenTensorHandle);
};

}  // namespace tilewright::direct
