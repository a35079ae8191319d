/* Memory for large results. The system zeroes each fresh page, which costs a loop over batches up
 * to a third of its time, so the last large result that was freed is kept for the next. */
#pragma once
#include <Python.h>
#include <numpy/arrayobject.h>
#include <sys/mman.h>

enum { SPARE_LEAST = 4 << 20, SPARE_MOST = 256 << 20, HUGE_PAGE = 2 << 20 };

/* All of this runs under the GIL. */
static PyDataMem_Handler recycling;
static PyDataMemAllocator *numpy_allocator;
static PyObject *recycling_capsule;
static void *spare;
static size_t spare_size;

static void *take_result(void *context, size_t size) {
    void *memory = spare;
    spare = NULL;
    if (memory && size == spare_size) return memory;
    if (memory) numpy_allocator->free(context, memory, spare_size);
    return numpy_allocator->malloc(context, size);
}

static void return_result(void *context, void *memory, size_t size) {
    if (size < SPARE_LEAST || size > SPARE_MOST) return numpy_allocator->free(context, memory, size);
    if (spare) numpy_allocator->free(context, spare, spare_size);
    spare = memory, spare_size = size;
    /* The system may take these pages back whenever it is short of memory. */
    size_t skipped = -(uintptr_t)memory % HUGE_PAGE;
    madvise((char *)memory + skipped, (size - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_FREE);
}

static int sw_prepare_results(void) {
    PyDataMem_Handler *numpy = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!numpy) return -1;
    numpy_allocator = &numpy->allocator;
    recycling = (PyDataMem_Handler){"shardwise", 1, numpy->allocator};
    recycling.allocator.malloc = take_result, recycling.allocator.free = return_result;
    return (recycling_capsule = PyCapsule_New(&recycling, "mem_handler", NULL)) ? 0 : -1;
}

/* An ordinary array that owns its memory, as from np.empty. */
static PyObject *sw_new_result(int rank, npy_intp *shape, PyArray_Descr *dtype) {
    double nbytes = PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < rank; axis++) nbytes *= shape[axis];
    PyObject *usual = NULL, *type, *value, *traceback;
    if (nbytes >= SPARE_LEAST && !(usual = PyDataMem_SetHandler(recycling_capsule))) return NULL;
    Py_INCREF(dtype); /* NumPy takes this reference. */
    PyObject *array = PyArray_Empty(rank, shape, dtype, 0);
    if (usual) {
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(PyDataMem_SetHandler(usual));
        Py_DECREF(usual);
        PyErr_Restore(type, value, traceback);
    }
    return array;
}
