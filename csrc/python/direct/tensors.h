// Between Python's tensors and the stable ABI's.
#pragma once

#include "python/direct/limited_api.h"

#include <dlfcn.h>

#include "ops/tensors.h"

namespace tilewright::direct {

using ops::Tensor;

// False on other devices than ours, for lazy zeros, whose address is their offset from null, and for what may be a
// conjugated view. No operator takes wider complex numbers.
inline bool has_memory(AtenTensorHandle tensor) {
  int32_t device = 0, dtype = 0;
  int64_t offset = 0, elements = 0;
  const void* data = nullptr;
  aoti_torch_get_device_type(tensor, &device);
  if (device != aoti_torch_device_type_cuda() && device != aoti_torch_device_type_cpu()) return false;
  if (aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_get_storage_offset(tensor, &offset) ||
      aoti_torch_get_numel(tensor, &elements) || torch_get_const_data_ptr(tensor, &data))
    return false;
  if (dtype == aoti_torch_dtype_complex32()) return false;
  return elements == 0 || reinterpret_cast<uintptr_t>(data) > offset * aoti_torch_dtype_element_size(dtype);
}

// Of libtorch_python, or of a library that it needs.
inline void* find_symbol(const char* name) {
  return dlsym(dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD), name);
}

template <class Function>
class Symbol {
 public:
  explicit Symbol(const char* name) : function_(reinterpret_cast<Function*>(find_symbol(name))) {
    if (!function_) throw std::runtime_error(std::string("tilewright: this build of torch lacks ") + name);
  }

  auto operator()(auto... arguments) const { return function_(arguments...); }

 private:
  Function* function_;
};

class TensorBridge {
 public:
  virtual ~TensorBridge() = default;
  virtual Tensor from_python(PyObject* object) const = 0;
  virtual Owned to_python(const Tensor& tensor) const = 0;
  virtual bool requires_grad(PyObject* object) const = 0;
  // The wrappers of torch.func have no storage, and a negated view's holds other values than its own.
  virtual bool stores_its_values(PyObject* object, const Tensor& tensor) const = 0;
};

// From torch 2.14 on.
class StableBridge final : public TensorBridge {
 public:
  static bool is_available() { return find_symbol(kToPython) && find_symbol(kHasStorage); }

  Tensor from_python(PyObject* object) const override {
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(from_python_(object, &handle));
    return Tensor(handle);
  }

  Owned to_python(const Tensor& tensor) const override {
    PyObject* result = nullptr;
    TORCH_ERROR_CODE_CHECK(to_python_(tensor.get(), nullptr, &result));
    return owned(result);
  }

  bool requires_grad(PyObject* object) const override { return is_true(PyObject_GetAttr(object, requires_grad_)); }

  bool stores_its_values(PyObject* object, const Tensor& tensor) const override {
    bool has_storage = false;
    TORCH_ERROR_CODE_CHECK(has_storage_(tensor.get(), &has_storage));
    return has_storage && !is_true(PyObject_CallMethodObjArgs(object, is_neg_, nullptr));
  }

 private:
  static constexpr const char* kToPython = "torch_tensor_to_pyobject";
  static constexpr const char* kHasStorage = "torch_has_storage";

  PyObject* requires_grad_ = PyUnicode_InternFromString("requires_grad");
  PyObject* is_neg_ = PyUnicode_InternFromString("is_neg");
  Symbol<AOTITorchError(PyObject*, AtenTensorHandle*)> from_python_{"torch_tensor_from_pyobject"};
  Symbol<AOTITorchError(AtenTensorHandle, void*, PyObject**)> to_python_{kToPython};
  Symbol<AOTITorchError(AtenTensorHandle, bool*)> has_storage_{kHasStorage};
};

// For torch 2.11 to 2.13, which can no longer change. A Python tensor there starts with the at::Tensor that a handle
// points to, and that with the address of its TensorImpl.
class LayoutBridge final : public TensorBridge {
 public:
  Tensor from_python(PyObject* object) const override {
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(reinterpret_cast<AtenTensorHandle>(object + 1), &handle));
    return Tensor(handle);
  }

  Owned to_python(const Tensor& tensor) const override { return owned(wrap_(tensor.get())); }

  bool requires_grad(PyObject* object) const override { return requires_grad_(tensor_impl(object)); }

  bool stores_its_values(PyObject* object, const Tensor& tensor) const override {
    return has_storage_(tensor_impl(object)) && !is_neg_(tensor.get());
  }

 private:
  static void* tensor_impl(PyObject* object) { return *reinterpret_cast<void**>(object + 1); }

  Symbol<PyObject*(AtenTensorHandle)> wrap_{"_Z16THPVariable_WrapRKN2at10TensorBaseE"};
  Symbol<bool(AtenTensorHandle)> is_neg_{"_ZN2at6native6is_negERKNS_6TensorE"};
  Symbol<bool(void*)> has_storage_{"_ZNK3c1010TensorImpl11has_storageEv"};
  Symbol<bool(void*)> requires_grad_{"_ZNK3c1010TensorImpl13requires_gradEv"};
};

}  // namespace tilewright::direct
