// An operator's kernel on plain values, for Python's direct calls. torch's boxes cost an allocation or two each.
#pragma once

#include <variant>

#include "ops/tensors.h"

namespace tilewright::ops {

using Value = std::variant<std::monostate, Tensor, bool, int64_t, double, ScalarType, std::string, Sizes>;
using Values = std::vector<Value>;

// Each names the alternative of a Value that has its number.
enum class Kind { kNone, kTensor, kBool, kInt, kFloat, kDtype, kText, kInts, kOther };

struct Parameter {
  Kind kind;
  bool is_optional;
};

struct UnboxedKernel {
  std::vector<Parameter> parameters;
  // Appends the results to the arguments. Null for an operator that takes or returns any other type.
  void (*run)(Values&) = nullptr;
};

template <class T>
struct Unboxing {
  static constexpr Parameter kParameter = []<class... Known>(std::variant<Known...>*) {
    int place = 0;
    static_cast<void>(((std::is_same_v<T, Known> || !++place) || ...));
    return Parameter{Kind(place), false};
  }(static_cast<Value*>(nullptr));

  static const T& from(const Value& value) { return std::get<T>(value); }
};

template <class T>
struct Unboxing<std::optional<T>> {
  static constexpr Parameter kParameter{Unboxing<T>::kParameter.kind, true};

  static std::optional<T> from(const Value& value) {
    const T* const present = std::get_if<T>(&value);
    return present ? std::optional(*present) : std::nullopt;
  }
};

inline void append(Values& values, OptionalTensor result) {
  result ? values.emplace_back(std::move(*result)) : values.emplace_back();
}

template <std::convertible_to<OptionalTensor>... Results>
void append(Values& values, std::tuple<Results...> results) {
  std::apply([&](auto&... result) { (append(values, std::move(result)), ...); }, results);
}

template <auto kFunction, class Result, class... Arguments>
UnboxedKernel unboxed(Result (*)(Arguments...)) {
  constexpr bool kReturnsTensors = requires(Values values) { append(values, std::declval<Result>()); };
  constexpr bool kTakesValues = ((Unboxing<std::decay_t<Arguments>>::kParameter.kind != Kind::kOther) && ...);
  if constexpr (kTakesValues && (kReturnsTensors || std::is_void_v<Result>)) {
    const auto run = [](Values& values) {
      const auto call = [&]<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
        return kFunction(Unboxing<std::decay_t<Arguments>>::from(values[kPlaces])...);
      };
      if constexpr (std::is_void_v<Result>) {
        call(std::index_sequence_for<Arguments...>{});
      } else {
        append(values, call(std::index_sequence_for<Arguments...>{}));
      }
    };
    return {{Unboxing<std::decay_t<Arguments>>::kParameter...}, run};
  } else {
    return {};
  }
}

}  // namespace tilewright::ops
