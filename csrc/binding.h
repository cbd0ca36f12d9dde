// How Python's arguments become a kernel's. Addresses are trusted: gradcomp/ops/ checks the tensors
// behind them.
#pragma once

#include <vector>

#include "common/kernel_list.h"

namespace gradcomp {

using Address = uintptr_t;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

struct Table {
  std::vector<Segment> segments;
  Bucket bucket;  // points into `segments`
};

// What Python passes for a kernel's parameter: an address for a pointer, a table for a bucket.
template <class T>
struct Argument {
  using Given = T;
  static T from(T value) { return value; }
};

template <class T>
struct Argument<T*> {
  using Given = Address;
  static T* from(Address address) { return pointer<T>(address); }
};

template <>
struct Argument<const Bucket&> {
  using Given = const Table&;
  static const Bucket& from(const Table& table) { return table.bucket; }
};

// A method of `Self` that hands `call` its object and then a kernel's parameters.
template <class Self, class Call, class... Parameters>
auto method_for(void (*)(Parameters...), Call call) {
  return [call](const Self& self, typename Argument<Parameters>::Given... arguments) {
    call(self, Argument<Parameters>::from(arguments)...);
  };
}

}  // namespace gradcomp
