// tilewright.libtilewright: runs an operator's kernel straight from Python, where the dispatcher would do nothing else.
// The way through torch.ops takes as long as a whole torch.add.
#include "python/direct/limited_api.h"

#include <unordered_map>

#include "ops/checks.h"
#include "ops/operators.h"
#include "python/direct/signature.h"
#include "python/direct/tensors.h"

namespace tilewright::direct {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

struct Kernel {
  Signature signature;
  void (*run)(StableIValue*, uint64_t, uint64_t);
};

// What is looked up once. It is never released.
struct Torch {
  Torch(PyObject* torch, PyObject* observers_tuple, PyObject* has_storage_function)
      : has_storage(shared(has_storage_function).release()) {
    const auto attribute = [](PyObject* of, const char* name) {
      return owned(PyObject_GetAttrString(of, name)).release();
    };
    tensor = attribute(torch, "Tensor");
    parameter = attribute(attribute(torch, "nn"), "Parameter");
    is_neg = attribute(tensor, "is_neg");
    out_of_memory = attribute(torch, "OutOfMemoryError");
    for (Py_ssize_t place = 0; place < PyTuple_Size(observers_tuple); ++place)
      observers.push_back(shared(PyTuple_GetItem(observers_tuple, place)).release());
    for (const auto& [type, dtype] : ops::kKnownDtypes) dtypes[attribute(torch, ops::dtype_text(type).c_str())] = type;
  }

  PyObject *tensor, *parameter, *is_neg, *has_storage, *out_of_memory;
  PyObject* requires_grad = PyUnicode_InternFromString("requires_grad");
  std::vector<PyObject*> observers;
  std::unordered_map<PyObject*, ops::ScalarType> dtypes;
  std::unordered_map<PyObject*, std::optional<Kernel>> kernels;
  TensorBridge bridge;
};

Torch* known = nullptr;

bool is_of(PyObject* object, const void* type) { return Py_TYPE(object) == type; }

// Empty for an operator that is written in Python, and for one on lists of tensors, which torch converts faster.
const std::optional<Kernel>& kernel_of(PyObject* op) {
  if (const auto found = known->kernels.find(op); found != known->kernels.end()) return found->second;
  const Owned name = owned(PyObject_CallNoArgs(owned(PyObject_GetAttrString(op, "name")).get()));
  const std::string qualified = PyUnicode_AsUTF8AndSize(name.get(), nullptr);
  const auto found = ops::Operators::by_name().find(qualified.substr(qualified.rfind(':') + 1));
  std::optional<Kernel>& kernel = known->kernels[shared(op).release()];
  if (found != ops::Operators::by_name().end()) kernel = {Signature(found->second.schema), found->second.kernel};
  if (kernel && kernel->signature.has_tensor_lists()) kernel.reset();
  return kernel;
}

// A call's arguments. They are read in one pass and boxed in another, so that a refusal has nothing to release.
class Arguments {
 public:
  explicit Arguments(bool notes_gradients) : notes_gradients_(notes_gradients) {
    values_.reserve(kMostValues);
    tensors_.reserve(kMostValues);
  }

  bool wants_gradient() const { return wants_gradient_; }

  // False for whatever the dispatcher must convert, or refuse.
  bool read(Type type, PyObject* value) {
    if (type.is_optional) values_.push_back(value != Py_None);
    if (value == Py_None) return type.is_optional;
    if (type.is_list) return read_list(type.element(), value);
    switch (type.kind) {
      case Kind::kTensor:
        return read_tensor(value);
      case Kind::kBool:
        return add(value == Py_True, value == Py_True || value == Py_False);
      case Kind::kFloat:
        return is_of(value, &PyFloat_Type) && add(PyFloat_AsDouble(value));
      case Kind::kInt: {
        int overflow = 1;
        const int64_t number = is_of(value, &PyLong_Type) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
        return add(number, !overflow);
      }
      case Kind::kDtype: {
        const auto found = known->dtypes.find(value);
        return found != known->dtypes.end() && add(found->second);
      }
      case Kind::kText: {
        Py_ssize_t length = 0;
        const char* text = is_of(value, &PyUnicode_Type) ? PyUnicode_AsUTF8AndSize(value, &length) : nullptr;
        if (!text) PyErr_Clear();
        return add(text, text) && add<int64_t>(length);
      }
    }
    return false;
  }

  StableIValue box(Type type) {
    if (type.is_optional)
      return next() ? from(new StableIValue(box({type.kind, type.is_list, false}))) : from(std::nullopt);
    if (type.is_list) {
      std::vector<StableIValue> items(next());
      for (StableIValue& item : items) item = box(type.element());
      return from(items);
    }
    if (type.kind == Kind::kTensor) return from(static_cast<void*>(tensors_[next()].release()));
    if (type.kind != Kind::kText) return next();
    const char* const text = to<const char*>(next());
    return from(std::string(text, next()));
  }

 private:
  static constexpr int kMostValues = 32;

  template <class T>
  bool add(T value, bool valid = true) {
    values_.push_back(from(value));
    return valid;
  }

  StableIValue next() { return values_[boxed_++]; }

  bool read_list(Type element, PyObject* list) {
    if (!is_of(list, &PyList_Type) && !is_of(list, &PyTuple_Type)) return false;
    const Owned items = owned(PySequence_Tuple(list));
    const Py_ssize_t count = PyTuple_Size(items.get());
    values_.push_back(count);
    for (Py_ssize_t place = 0; place < count; ++place) {
      if (!read(element, PyTuple_GetItem(items.get(), place))) return false;
    }
    return true;
  }

  // Subclasses, the wrappers of torch.func, negated views and lazy zeros do not hold their values in their memory.
  bool read_tensor(PyObject* value) {
    const auto holds = [&](PyObject* test) { return is_true(PyObject_CallFunctionObjArgs(test, value, nullptr)); };
    if (!is_of(value, known->tensor) && !is_of(value, known->parameter)) return false;
    if (!holds(known->has_storage) || holds(known->is_neg)) return false;
    values_.push_back(tensors_.size());
    if (!has_memory(tensors_.emplace_back(known->bridge.from_python(value)))) return false;
    if (notes_gradients_ && !wants_gradient_) wants_gradient_ = is_true(PyObject_GetAttr(value, known->requires_grad));
    return true;
  }

  bool notes_gradients_, wants_gradient_ = false;
  std::vector<StableIValue> values_;
  std::vector<Handle> tensors_;
  size_t boxed_ = 0;
};

Owned unbox(Type type, StableIValue value) {
  if (type.is_optional) {
    const auto inner = to<std::optional<StableIValue>>(value);
    return inner ? unbox(type.element(), *inner) : shared(Py_None);
  }
  return known->bridge.to_python(Handle(to<AtenTensorHandle>(value)));
}

Owned run(PyObject* op, PyObject* given, bool has_gradient) {
  for (PyObject* observer : known->observers) {
    if (is_true(PyObject_CallNoArgs(observer))) return shared(Py_NotImplemented);
  }
  const std::optional<Kernel>& kernel = kernel_of(op);
  if (!kernel || PyTuple_Size(given) != std::ssize(kernel->signature.arguments)) return shared(Py_NotImplemented);
  const auto& [inputs, results] = kernel->signature;
  Arguments arguments(has_gradient && aoti_torch_grad_mode_is_enabled());
  for (size_t place = 0; place < inputs.size(); ++place) {
    if (!arguments.read(inputs[place], PyTuple_GetItem(given, place))) return shared(Py_NotImplemented);
  }
  if (arguments.wants_gradient()) return shared(Py_Ellipsis);

  std::vector<StableIValue> stack(std::max(inputs.size(), results.size()));
  for (size_t place = 0; place < inputs.size(); ++place) stack[place] = arguments.box(inputs[place]);
  {
    const WithoutGil other_threads_may_run;
    kernel->run(stack.data(), inputs.size(), results.size());
  }
  if (results.size() < 2) return results.empty() ? shared(Py_None) : unbox(results[0], stack[0]);
  Owned tuple = owned(PyTuple_New(results.size()));
  for (size_t place = 0; place < results.size(); ++place)
    PyTuple_SetItem(tuple.get(), place, unbox(results[place], stack[place]).release());
  return tuple;
}

// Raises what torch would.
template <class Body>
PyObject* with_python_errors(Body&& body) {
  try {
    return body().release();
  } catch (const PythonError&) {
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    PyErr_SetString(is_handling_out_of_memory() ? known->out_of_memory : PyExc_RuntimeError,
                    std::string(text.substr(0, text.find("\nException raised from"))).c_str());
  }
  return nullptr;
}

// See libtilewright.pyi.
PyObject* configure(PyObject*, PyObject* const* given, Py_ssize_t count) {
  return with_python_errors([&] {
    if (count != 3) throw std::runtime_error("configure takes torch, observers and has_storage");
    known = new Torch(given[0], given[1], given[2]);
    return shared(Py_None);
  });
}

PyObject* run_directly(PyObject*, PyObject* const* given, Py_ssize_t count) {
  return with_python_errors([&] {
    if (count != 3 || !known) throw std::runtime_error("run_directly takes op, args and has_gradient, after configure");
    return run(given[0], given[1], given[2] == Py_True);
  });
}

PyMethodDef method(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

}  // namespace
}  // namespace tilewright::direct

PyMODINIT_FUNC PyInit_libtilewright() {
  using namespace tilewright::direct;
  static PyMethodDef methods[] = {method("configure", configure), method("run_directly", run_directly), {}};
  static PyModuleDef module{
      PyModuleDef_HEAD_INIT, "libtilewright", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&module);
}
