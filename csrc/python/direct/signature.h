// The types of an operator's arguments and results, from its schema.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace tilewright::direct {

enum class Kind { kTensor, kInt, kFloat, kBool, kText, kDtype };

struct Type {
  Kind kind;
  bool is_list;
  bool is_optional;

  // Of "Tensor(a! -> *)[]? amaxes=None".
  static Type of(std::string_view declaration) {
    const std::string_view name = declaration.substr(0, declaration.rfind(' ', declaration.find('=')));
    const Kind kind = name.starts_with("Tensor")       ? Kind::kTensor
                      : name.starts_with("float")      ? Kind::kFloat
                      : name.starts_with("bool")       ? Kind::kBool
                      : name.starts_with("str")        ? Kind::kText
                      : name.starts_with("ScalarType") ? Kind::kDtype
                                                       : Kind::kInt;
    return {kind, name.find('[') != name.npos, name.ends_with('?')};
  }

  Type element() const { return {kind, false, false}; }
};

struct Signature {
  std::vector<Type> arguments, results;

  explicit Signature(std::string_view schema) {
    const size_t arrow = schema.rfind(" -> "), first = schema.find('(');
    arguments = types_in(schema.substr(first, arrow - first));
    results = types_in(schema.substr(arrow + 4));
  }

  bool has_tensor_lists() const {
    return std::ranges::any_of(arguments, [](Type type) { return type.is_list && type.kind == Kind::kTensor; });
  }

 private:
  static std::vector<Type> types_in(std::string_view list) {
    if (list.starts_with('(')) list = list.substr(1, list.size() - 2);
    std::vector<Type> types;
    bool in_default = false;  // such as [-1, -1]
    for (size_t place = 0; place < list.size(); ++place) {
      if (list[place] == '[' || list[place] == ']') in_default = list[place] == '[';
      if (place == 0 || (place > 1 && list[place - 2] == ',' && !in_default))
        types.push_back(Type::of(list.substr(place, list.find(',', place) - place)));
    }
    return types;
  }
};

}  // namespace tilewright::direct
