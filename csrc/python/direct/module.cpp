// tilewright.libtilewright: runs an operator's kernel straight from Python, where the dispatcher would do nothing else.
// The way through torch.ops takes as long as a whole torch.add.
#include "python/direct/limited_api.h"

#include <unordered_map>

#include "ops/checks.h"
#include "ops/operators.h"
#include "python/direct/tensors.h"

namespace tilewright::direct {
namespace {

using ops::Kind;
using ops::Values;

struct Operator {
  const ops::UnboxedKernel* kernel = nullptr;  // none for one that is written in Python
  PyObject* record = nullptr;
  PyObject* observer = nullptr;
};

// What is looked up once. It is never released.
struct Torch {
  Torch(PyObject* torch, PyObject* observers_tuple) {
    const auto attribute = [](PyObject* of, const char* name) {
      return owned(PyObject_GetAttrString(of, name)).release();
    };
    tensor = attribute(torch, "Tensor");
    parameter = attribute(attribute(torch, "nn"), "Parameter");
    out_of_memory = attribute(torch, "OutOfMemoryError");
    for (Py_ssize_t place = 0; place < PyTuple_Size(observers_tuple); ++place)
      observers.push_back(shared(PyTuple_GetItem(observers_tuple, place)).release());
    for (const auto& [type, dtype] : ops::kKnownDtypes) dtypes[attribute(torch, ops::dtype_text(type).c_str())] = type;
  }

  PyObject *tensor, *parameter, *out_of_memory;
  std::vector<PyObject*> observers;
  std::unordered_map<PyObject*, ops::ScalarType> dtypes;
  std::unordered_map<PyObject*, Operator> operators;
  const TensorBridge* bridge =
      StableBridge::is_available() ? static_cast<TensorBridge*>(new StableBridge) : new LayoutBridge;
};

Torch* known = nullptr;

bool is_of(PyObject* object, const void* type) { return Py_TYPE(object) == type; }

Operator& operator_of(PyObject* op) {
  if (const auto found = known->operators.find(op); found != known->operators.end()) return found->second;
  const Owned name = owned(PyObject_CallNoArgs(owned(PyObject_GetAttrString(op, "name")).get()));
  const std::string qualified = PyUnicode_AsUTF8AndSize(name.get(), nullptr);
  const auto found = ops::Operators::by_name().find(qualified.substr(qualified.rfind(':') + 1));
  Operator& entry = known->operators[shared(op).release()];
  if (found != ops::Operators::by_name().end() && found->second.run) entry.kernel = &found->second;
  return entry;
}

std::optional<int64_t> read_int(PyObject* object) {
  int overflow = 1;
  const int64_t number = is_of(object, &PyLong_Type) ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
  return overflow ? std::nullopt : std::optional(number);
}

std::optional<ops::Sizes> read_ints(PyObject* object) {
  if (!is_of(object, &PyList_Type) && !is_of(object, &PyTuple_Type)) return {};
  const Owned items = owned(PySequence_Tuple(object));
  ops::Sizes numbers(PyTuple_Size(items.get()));
  for (size_t place = 0; place < numbers.size(); ++place) {
    const auto number = read_int(PyTuple_GetItem(items.get(), place));
    if (!number) return {};
    numbers[place] = *number;
  }
  return numbers;
}

std::optional<std::string> read_text(PyObject* object) {
  Py_ssize_t length = 0;
  if (const char* text = is_of(object, &PyUnicode_Type) ? PyUnicode_AsUTF8AndSize(object, &length) : nullptr)
    return std::string(text, length);
  PyErr_Clear();
  return {};
}

ops::OptionalTensor read_tensor(PyObject* object) {
  if (!is_of(object, known->tensor) && !is_of(object, known->parameter)) return {};
  Tensor tensor = known->bridge->from_python(object);
  if (!known->bridge->stores_its_values(object, tensor) || !has_memory(tensor.get())) return {};
  return tensor;
}

// False for whatever the dispatcher must convert, or refuse.
bool read(ops::Parameter parameter, PyObject* object, Values& values) {
  const auto add = [&](auto value) { return value && (values.emplace_back(std::move(*value)), true); };
  if (object == Py_None) return parameter.is_optional && add(std::optional(std::monostate{}));
  switch (parameter.kind) {
    case Kind::kTensor:
      return add(read_tensor(object));
    case Kind::kBool:
      return (object == Py_True || object == Py_False) && add(std::optional(object == Py_True));
    case Kind::kInt:
      return add(read_int(object));
    case Kind::kFloat:
      return is_of(object, &PyFloat_Type) && add(std::optional(PyFloat_AsDouble(object)));
    case Kind::kDtype: {
      const auto found = known->dtypes.find(object);
      return found != known->dtypes.end() && add(std::optional(found->second));
    }
    case Kind::kText:
      return add(read_text(object));
    case Kind::kInts:
      return add(read_ints(object));
    default:
      return false;
  }
}

Owned to_python(std::span<const ops::Value> results) {
  if (results.size() < 2) {
    const Tensor* const tensor = results.empty() ? nullptr : std::get_if<Tensor>(&results[0]);
    return tensor ? known->bridge->to_python(*tensor) : shared(Py_None);
  }
  Owned tuple = owned(PyTuple_New(results.size()));
  for (size_t place = 0; place < results.size(); ++place)
    PyTuple_SetItem(tuple.get(), place, to_python(results.subspan(place, 1)).release());
  return tuple;
}

Owned run(const Operator& op, PyObject* arguments) {
  constexpr int kMostResults = 8;
  const auto observes = [](PyObject* observer) { return observer && is_true(PyObject_CallNoArgs(observer)); };
  if (!op.kernel || std::ranges::any_of(known->observers, observes) || observes(op.observer))
    return shared(Py_NotImplemented);
  const std::vector<ops::Parameter>& parameters = op.kernel->parameters;
  if (PyTuple_Size(arguments) != std::ssize(parameters)) return shared(Py_NotImplemented);

  // They outlive the kernel, since dropping a tensor that Python holds would take the GIL again, for each.
  Values values;
  values.reserve(parameters.size() + kMostResults);
  const bool records = op.record && aoti_torch_grad_mode_is_enabled();
  bool wants_gradient = false;
  for (size_t place = 0; place < parameters.size(); ++place) {
    PyObject* const argument = PyTuple_GetItem(arguments, place);
    if (!read(parameters[place], argument, values)) return shared(Py_NotImplemented);
    wants_gradient |=
        records && std::holds_alternative<Tensor>(values.back()) && known->bridge->requires_grad(argument);
  }
  if (wants_gradient) return owned(PyObject_CallObject(op.record, arguments));
  {
    const WithoutGil other_threads_may_run;
    op.kernel->run(values);
  }
  return to_python(std::span(values).subspan(parameters.size()));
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

// Each of these is described in libtilewright.pyi, and takes two arguments.

Owned configure(PyObject* torch, PyObject* observers) {
  known = new Torch(torch, observers);
  return shared(Py_None);
}

Owned record_with(PyObject* op, PyObject* record) {
  operator_of(op).record = shared(record).release();
  return shared(Py_None);
}

Owned add_observer(PyObject* op, PyObject* observer) {
  operator_of(op).observer = shared(observer).release();
  return shared(Py_None);
}

Owned run_directly(PyObject* op, PyObject* arguments) { return run(operator_of(op), arguments); }

Owned run_kernel(PyObject* op, PyObject* arguments) { return run({operator_of(op).kernel}, arguments); }

template <Owned (*kFunction)(PyObject*, PyObject*)>
PyMethodDef method(const char* name) {
  const auto function = [](PyObject*, PyObject* const* given, Py_ssize_t count) {
    return with_python_errors([&] {
      if (count != 2 || (!known && kFunction != configure))
        throw std::runtime_error("libtilewright's functions take two arguments, and configure comes first");
      return kFunction(given[0], given[1]);
    });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(+function)), METH_FASTCALL, nullptr};
}

}  // namespace
}  // namespace tilewright::direct

PyMODINIT_FUNC PyInit_libtilewright() {
  using namespace tilewright::direct;
  static PyMethodDef methods[] = {method<configure>("configure"),       method<record_with>("record_with"),
                                  method<add_observer>("add_observer"), method<run_directly>("run_directly"),
                                  method<run_kernel>("run_kernel"),     {}};
  static PyModuleDef module{
      PyModuleDef_HEAD_INIT, "libtilewright", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&module);
}
