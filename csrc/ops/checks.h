// Argument checks. Each error names the operator, the argument, what was expected and what was received.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <sstream>

#include "ops/tensors.h"
#include "runtime/switches.h"

namespace tilewright::ops {

// A tensor with the name that errors call it by, such as `others[3]`.
struct Argument {
  const char* name;
  const Tensor& tensor;
  int64_t index = -1;
};

struct Label {
  const char* name;
  int64_t index;
};

inline std::ostream& operator<<(std::ostream& stream, const Label& label) {
  stream << label.name;
  return label.index < 0 ? stream : stream << '[' << label.index << ']';
}

inline std::ostream& operator<<(std::ostream& stream, const Argument& argument) {
  return stream << Label{argument.name, argument.index};
}

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline std::string dtype_text(ScalarType type) {
  using enum ScalarType;
  constexpr std::pair<ScalarType, const char*> kRenamed[] = {{Half, "float16"},
                                                             {Float, "float32"},
                                                             {Double, "float64"},
                                                             {Byte, "uint8"},
                                                             {Char, "int8"},
                                                             {Short, "int16"},
                                                             {Int, "int32"},
                                                             {Long, "int64"},
                                                             {ComplexFloat, "complex64"},
                                                             {ComplexDouble, "complex128"}};
  for (const auto& [renamed, name] : kRenamed) {
    if (renamed == type) return name;
  }
  std::string name = torch::headeronly::toString(type);
  std::ranges::transform(name, name.begin(), ::tolower);
  return name;
}

inline std::string dtype_text(const Tensor& tensor) { return dtype_text(tensor.scalar_type()); }

inline std::string device_text(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

inline bool same_device(const Tensor& a, const Tensor& b) {
  return a.is_cpu() ? b.is_cpu() : dry_run || (b.is_cuda() && a.get_device_index() == b.get_device_index());
}

// The tensor on the CPU. One on a GPU is fetched only if the user has agreed to wait for that.
inline OptionalTensor values_to_check(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  if (dry_run || !check_device_arguments()) return std::nullopt;
  return torch::stable::to(tensor, torch::stable::Device(torch::stable::DeviceType::CPU));
}

struct Checks {
  const char* op;

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    ((message << op << ": ") << ... << parts);
    throw std::runtime_error(message.str());
  }

  // For a call whose rows would depend on each other, for that reason.
  template <class... Parts>
  void refuse_invariance(const Parts&... reason) const {
    if (batch_invariant) fail("cannot run under batch_invariant, since ", reason...);
  }

  // `dims` names the dimensions, as in "[M, K]".
  void rank(const Argument& argument, int64_t rank, const char* dims) const {
    if (argument.tensor.dim() != rank) {
      fail(argument, " must be ", rank, "-D ", dims, ", got shape ", shape_text(argument.tensor.sizes()));
    }
  }

  void has_rows(const Argument& argument) const {
    if (argument.tensor.dim() == 0) fail(argument, " must have one dimension or more, got shape []");
  }

  void indices(const Argument& argument) const {
    if (argument.tensor.scalar_type() != ScalarType::Int && argument.tensor.scalar_type() != ScalarType::Long) {
      fail(argument, " must be int32 or int64, got ", dtype_text(argument.tensor));
    }
  }

  template <class Sizes = std::initializer_list<int64_t>>
  void shape(const Argument& argument, const Sizes& expected, const char* dims) const {
    if (!std::ranges::equal(argument.tensor.sizes(), expected)) {
      fail(argument, " must have shape ", dims, " = ", shape_text(expected), ", got ",
           shape_text(argument.tensor.sizes()));
    }
  }

  // For the argument that sets the call's dtype and device.
  void floating(const Argument& argument) const {
    if (element_bytes(known_dtype(argument.tensor.scalar_type()).value_or(DType::kByte)) == 1) {
      fail(argument, " must be bfloat16, float16, float32 or float64, got ", dtype_text(argument.tensor));
    }
    known_device(argument);
  }

  // The types that the memory-bound kernels take. `name` is an Argument or a string.
  void narrow_floating(const auto& name, ScalarType type) const {
    if (type != ScalarType::BFloat16 && type != ScalarType::Half && type != ScalarType::Float) {
      fail(name, " must be bfloat16, float16 or float32, got ", dtype_text(type));
    }
  }
  void narrow_floating(const Argument& argument) const { narrow_floating(argument, argument.tensor.scalar_type()); }

  void dense(const Argument& argument) const {
    int32_t layout;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(argument.tensor.get(), &layout));
    if (layout != aoti_torch_layout_strided()) fail(argument, " must be dense, got a sparse or opaque layout");
  }

  void known_device(const Argument& argument) const {
    dense(argument);
    if (!argument.tensor.is_cpu() && !argument.tensor.is_cuda() && !dry_run) {
      fail(argument, " must be on the CPU or a CUDA device, got ", device_text(argument.tensor));
    }
  }

  void same_dtype_and_device(const Argument& argument, const Argument& model) const {
    if (argument.tensor.scalar_type() != model.tensor.scalar_type()) {
      fail(argument, " must have the dtype of ", model, ", ", dtype_text(model.tensor), ", got ",
           dtype_text(argument.tensor));
    }
    device(argument, model);
  }

  void dtype(const Argument& argument, ScalarType expected) const {
    if (argument.tensor.scalar_type() != expected) {
      fail(argument, " must be ", dtype_text(expected), ", got ", dtype_text(argument.tensor));
    }
  }

  void same_length(const char* name, int64_t length, const char* model, int64_t expected) const {
    if (length != expected) fail(name, " must hold as many tensors as ", model, ", ", expected, ", got ", length);
  }

  void device(const Argument& argument, const Argument& model) const {
    dense(argument);
    if (!same_device(model.tensor, argument.tensor)) {
      fail(argument, " must be on the device of ", model, ", ", device_text(model.tensor), ", got ",
           device_text(argument.tensor));
    }
  }
};

}  // namespace tilewright::ops
