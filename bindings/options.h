#pragma once

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <set>
#include <string>
#include <utility>

#include "bindings.h"
#include "option_names.h"

namespace tiercel::bindings {

/// Sets the options that a dict has. Python has already checked each value's type.
class OptionReader {
 public:
  explicit OptionReader(nb::dict values) : values_(std::move(values)) {}

  template <typename Field>
  void operator()(const char* name, Field& field) {
    if (const nb::object value = take(name); !value.is_none()) field = nb::cast<Field>(value);
  }

  template <typename Field, typename Value, size_t Count>
  void operator()(const char* name, Field& field, const Words<Value, Count>& words) {
    if (const nb::object value = take(name); !value.is_none()) {
      field = meaning_of(words, nb::cast<std::string>(value)).value();
    }
  }

  /// Raises a TypeError for a key that was not asked for, and so would have no effect.
  void refuse_unread() const;

 private:
  nb::object take(const char* name);

  nb::dict values_;
  std::set<std::string> read_;
};

/// A job's options, from `values`: one struct, or a pair. They must read every key.
template <typename Options>
Options read_options(const nb::dict& values) {
  Options options;
  OptionReader reader(values);
  visit_options(options, reader);
  reader.refuse_unread();
  return options;
}

template <typename First, typename Second>
std::pair<First, Second> read_options(const nb::dict& values) {
  return read_options<std::pair<First, Second>>(values);
}

}  // namespace tiercel::bindings
