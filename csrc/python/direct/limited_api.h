// Python's limited API, as weak symbols: one library then serves every Python, and loads in a program without any.
#pragma once

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED  // which has no limited API
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <memory>

#pragma weak _Py_FalseStruct
#pragma weak _Py_NoneStruct
#pragma weak _Py_NotImplementedStruct
#pragma weak _Py_TrueStruct
#pragma weak Py_DecRef
#pragma weak Py_IncRef
#pragma weak PyErr_Clear
#pragma weak PyErr_Occurred
#pragma weak PyErr_SetString
#pragma weak PyEval_RestoreThread
#pragma weak PyEval_SaveThread
#pragma weak PyExc_RuntimeError
#pragma weak PyFloat_AsDouble
#pragma weak PyFloat_Type
#pragma weak PyList_Type
#pragma weak PyLong_AsLongLongAndOverflow
#pragma weak PyLong_Type
#pragma weak PyModule_Create2
#pragma weak PyObject_CallMethodObjArgs
#pragma weak PyObject_CallNoArgs
#pragma weak PyObject_CallObject
#pragma weak PyObject_GetAttr
#pragma weak PyObject_GetAttrString
#pragma weak PyObject_IsTrue
#pragma weak PySequence_Tuple
#pragma weak PyTuple_GetItem
#pragma weak PyTuple_New
#pragma weak PyTuple_SetItem
#pragma weak PyTuple_Size
#pragma weak PyTuple_Type
#pragma weak PyUnicode_AsUTF8AndSize
#pragma weak PyUnicode_InternFromString
#pragma weak PyUnicode_Type

namespace tilewright::direct {

// Thrown where Python's own error is set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned owned(PyObject* result) { return result ? Owned(result) : throw PythonError{}; }

inline Owned shared(PyObject* object) {
  Py_IncRef(object);
  return Owned(object);
}

inline bool is_true(PyObject* result) { return PyObject_IsTrue(owned(result).get()) > 0; }

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace tilewright::direct
