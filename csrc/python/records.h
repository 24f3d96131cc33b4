// Copies a named tuple of fused_gru/_call.py into its twin in core/call.h, field by field.
#pragma once

#include <pybind11/pybind11.h>

#include "python/tensors.h"

namespace fused_gru::python {

// The first reason why the kernels cannot read some tensors. Reading goes on after it, so that a
// tensor that is larger than its storage raises its error wherever it stands.
struct Problems {
  std::string first;

  void read(pybind11::handle object, const char* name, Argument& argument) {
    const char* problem = read_tensor(object, name, argument);
    if (problem && first.empty()) first = std::string(name) + " " + problem;
  }

  void read(pybind11::handle object, const char* name, std::vector<Argument>& arguments) {
    if (!PyTuple_Check(object.ptr()) && !PyList_Check(object.ptr())) {
      throw pybind11::type_error(std::string(name) + " must be a list");
    }
    arguments.resize(PySequence_Fast_GET_SIZE(object.ptr()));
    for (size_t i = 0; i < arguments.size(); ++i) {
      read(PySequence_Fast_GET_ITEM(object.ptr(), i), "a weight", arguments[i]);
    }
  }

  void read(pybind11::handle object, const char*, bool& flag) {
    const int truth = PyObject_IsTrue(object.ptr());
    if (truth < 0) throw pybind11::error_already_set();
    flag = truth;
  }

  void read(pybind11::handle object, const char*, Norm& norm) {
    if (!object.is_none()) norm = is(object, "batch") ? Norm::batch : Norm::layer;
  }

  void read(pybind11::handle object, const char*, Nonlinearity& nonlinearity) {
    if (is(object, "relu")) nonlinearity = Nonlinearity::relu;
  }

  void read(pybind11::handle object, const char*, double& number) {
    number = PyFloat_AsDouble(object.ptr());
    if (number == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
  }

 private:
  static bool is(pybind11::handle object, const char* text) {
    return PyUnicode_Check(object.ptr()) &&
           PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
  }
};

template <class Record>
class RecordReader {
 public:
  // Matches the fields by name, once, so that reading them takes no lookup.
  explicit RecordReader(const char* class_name)
      : type_(pybind11::module_::import("fused_gru._call").attr(class_name).ptr()) {
    const pybind11::tuple names = type_.attr("_fields");
    size_ = names.size();
    Record().visit([&](const char* name, auto&) {
      positions_.push_back(names.attr("index")(name).template cast<Py_ssize_t>());
    });
  }

  void read(pybind11::handle object, Record& record, Problems& problems) const {
    if (!type_.is(pybind11::type::handle_of(object)) || PyTuple_GET_SIZE(object.ptr()) != size_) {
      throw pybind11::type_error("expected a " + type_.attr("__name__").cast<std::string>());
    }
    const Py_ssize_t* position = positions_.data();
    record.visit([&](const char* name, auto& field) {
      problems.read(PyTuple_GET_ITEM(object.ptr(), *position++), name, field);
    });
  }

 private:
  pybind11::handle type_;  // its module keeps it alive
  Py_ssize_t size_;
  std::vector<Py_ssize_t> positions_;
};

}  // namespace fused_gru::python
