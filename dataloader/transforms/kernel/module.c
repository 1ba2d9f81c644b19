/* The Python module. _kernel.pyi describes it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

typedef struct {
    const char *name;
    Render *render;
} InstructionSet;

/* Lists those that this CPU has, the fastest first, and returns their number. */
static int instruction_sets(InstructionSet sets[3]) {
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
        __builtin_cpu_supports("bmi2"))
        sets[count++] = (InstructionSet){"avx2", render_avx2};
    sets[count++] = (InstructionSet){"sse2", render_baseline};
#elif defined(__aarch64__)
    sets[count++] = (InstructionSet){"neon", render_baseline};
#endif
    sets[count++] = (InstructionSet){"plain", render_plain};
    return count;
}

/* False unless it is height x width x channel, interleaved or planar. */
static bool as_pixels(Pixels *pixels, const Py_buffer *view) {
    if (view->ndim != 3 || view->itemsize != 1) return false;
    const Py_ssize_t *shape = view->shape, *strides = view->strides;
    if (MAX(shape[0], shape[1]) > MAX_SIDE || shape[2] < 1 || shape[2] > 4) return false;
    bool planar = strides[1] == 1 || shape[1] == 1;
    *pixels = (Pixels){view->buf, shape[0], shape[1], shape[2], strides[0], strides[2], planar};
    return planar || (strides[1] == shape[2] && strides[2] == 1);
}

/* False with an exception set. A job for arrays in another layout is left empty, and so declined.
 */
static bool read_job(Job *job, Py_buffer views[2], PyObject *tuple) {
    PyObject *source, *out;
    Axis *y = &job->down, *x = &job->across;
    int transposed, interpolation;
    if (!PyTuple_Check(tuple)) return PyErr_Format(PyExc_TypeError, "a job is a tuple"), false;
    if (!PyArg_ParseTuple(tuple, "Op(iiiiii)(iiiiii)iO", &source, &transposed, &y->start, &y->step,
                          &y->length, &y->size, &y->first, &y->direction, &x->start, &x->step,
                          &x->length, &x->size, &x->first, &x->direction, &interpolation, &out))
        return false;
    if (interpolation < NEAREST || interpolation > BICUBIC)
        return PyErr_Format(PyExc_ValueError, "no interpolation %d", interpolation), false;
    /* Only bytes, since a file that changed after its header was checked could lead anywhere. */
    bool is_file = PyBytes_Check(source);
    if (PyObject_GetBuffer(source, &views[0], PyBUF_STRIDED_RO) ||
        PyObject_GetBuffer(out, &views[1], PyBUF_STRIDED))
        return false;
    job->transposed = transposed;
    job->interpolation = interpolation;
    if (is_file) job->file = views[0].buf, job->file_size = views[0].len;
    if (!as_pixels(&job->out, &views[1]) || !(is_file || as_pixels(&job->pixels, &views[0])))
        *job = (Job){0};
    return true;
}

static PyObject *render_with(Render *render, PyObject *tuples, Job *jobs, Py_buffer *views) {
    Py_ssize_t count = PyTuple_Size(tuples);
    for (Py_ssize_t n = 0; n < count; n++)
        if (!read_job(&jobs[n], &views[2 * n], PyTuple_GetItem(tuples, n))) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    render(jobs, count);
    PyEval_RestoreThread(thread);
    PyObject *done = PyList_New(count);
    for (Py_ssize_t n = 0; done && n < count; n++)
        PyList_SetItem(done, n, PyBool_FromLong(jobs[n].done));
    return done;
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given, *tuples;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "Os", &given, &name)) return NULL;
    InstructionSet sets[3], *set = sets, *end = sets + instruction_sets(sets);
    while (set < end && strcmp(set->name, name)) set++;
    if (set == end) return PyErr_Format(PyExc_ValueError, "this CPU lacks %s", name);
    if (!(tuples = PySequence_Tuple(given))) return NULL;

    Py_ssize_t count = PyTuple_Size(tuples);
    Job *jobs = PyMem_Calloc(count, sizeof *jobs);
    Py_buffer *views = PyMem_Calloc(2 * count, sizeof *views);
    PyObject *done =
        jobs && views ? render_with(set->render, tuples, jobs, views) : PyErr_NoMemory();
    for (Py_ssize_t n = 0; views && n < 2 * count; n++) PyBuffer_Release(&views[n]);
    PyMem_Free(views);
    PyMem_Free(jobs);
    Py_DECREF(tuples);
    return done;
}

static PyObject *list_instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    InstructionSet sets[3] = {0};
    const char *formats[] = {"[s]", "[ss]", "[sss]"}, *format = formats[instruction_sets(sets) - 1];
    return Py_BuildValue(format, sets[0].name, sets[1].name, sets[2].name);
}

static PyMethodDef functions[] = {
    {"render", render, METH_VARARGS, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel",
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
