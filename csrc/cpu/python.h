// What the CPU module's bindings share: threads that heed Ctrl-C, and the addresses of tensors.
#pragma once

#include <optional>

#include "binding.h"
#include "cpu/tape.h"

namespace fastfuzzy {

// Python's handlers run here, and what one raises waits for `with_team` to pass it on.
inline bool signal_handler_raised() {
  const py::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

template <class Work>
auto with_team(int threads, Index elements, Work work) {
  try {
    std::optional<py::gil_scoped_release> unlocked;
    if (elements > kShortCall) unlocked.emplace();
    Team team(threads, signal_handler_raised);
    return work(team);
  } catch (const Interrupted&) {
    throw py::error_already_set();
  }
}

inline char* checked_address(std::uintptr_t address) {
  if (!address) throw std::runtime_error("a tensor has no memory: its storage has been freed");
  return reinterpret_cast<char*>(address);
}

// Of anything with a `data_ptr` method.
inline char* address_of(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("data_ptr");
  const auto address =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  if (!address) throw py::error_already_set();
  return checked_address(address.cast<std::uintptr_t>());
}

void bind_tapes(py::module_& module);

}  // namespace fastfuzzy
