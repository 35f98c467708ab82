// The module jaxckpt._native: a queue that Python submits jobs to. jaxckpt/_native.pyi describes it.
#include "huffman.h"
#include "jobs.h"  // first, because Python.h must be

#include <stdlib.h>
#include <string.h>

#include "crc32c.h"
#include "write.h"

#define TICKET "jaxckpt._native.Ticket"
#define MOST_THREADS 1024
#define SIGNAL_CHECK_MS 50

typedef struct {
    PyObject_HEAD
    struct pool *pool;
    PyObject *root;     // bytes
    PyObject *tickets;  // a set that keeps each request alive until it is over, whatever the caller drops
    enum direct direct;
} Queue;

static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"root", "threads", "direct", NULL};
    PyObject *root;
    Py_ssize_t threads;
    int direct;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&ni", names, PyUnicode_FSConverter, &root, &threads,
                                     &direct))
        return NULL;
    Queue *self = (Queue *)PyType_GenericAlloc(type, 0);
    if (!self) {
        Py_DECREF(root);
        return NULL;
    }
    self->root = root;
    self->direct = (enum direct)direct;
    if (threads < 1)
        PyErr_SetString(PyExc_ValueError, "A queue needs at least one thread.");
    else if ((self->tickets = PySet_New(NULL)) &&
             !(self->pool = pool_start(lesser((size_t)threads, MOST_THREADS))))
        PyErr_SetFromErrno(PyExc_OSError);
    if (!self->pool) Py_CLEAR(self);
    return (PyObject *)self;
}

static void stop(Queue *self) {
    if (pool_inherited(self->pool)) return;
    Py_BEGIN_ALLOW_THREADS
    pool_stop(self->pool);
    Py_END_ALLOW_THREADS
}

static struct request *request_of(PyObject *ticket) { return PyCapsule_GetPointer(ticket, TICKET); }

static void release_all(Queue *self) {
    while (PySet_Size(self->tickets) > 0) {
        PyObject *ticket = PySet_Pop(self->tickets);
        request_release(request_of(ticket));
        Py_DECREF(ticket);
    }
}

static void queue_dealloc(Queue *self) {
    if (self->pool) {
        stop(self);
        release_all(self);
        if (!pool_inherited(self->pool)) pool_free(self->pool);
    }
    Py_XDECREF(self->tickets);
    Py_XDECREF(self->root);
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool usable(Queue *self) {
    if (!pool_inherited(self->pool)) return true;
    PyErr_SetString(PyExc_RuntimeError,
                    "A save or load cannot go on in a forked process. Start another there.");
    return false;
}

static void free_ticket(PyObject *ticket) { request_free(request_of(ticket)); }

static PyObject *new_ticket(void) {
    struct request *request = calloc(1, sizeof *request);
    if (!request) return PyErr_NoMemory();
    PyObject *ticket = PyCapsule_New(request, TICKET, free_ticket);
    if (!ticket) free(request);
    return ticket;
}

static PyObject *submit(Queue *self, PyObject *jobs, request_parser *parse) {
    if (!usable(self) || !(jobs = PySequence_Tuple(jobs))) return NULL;
    PyObject *ticket = new_ticket();
    if (ticket) {
        struct request *request = request_of(ticket);
        if (parse(request, jobs, PyBytes_AsString(self->root), self->direct) &&
            !PySet_Add(self->tickets, ticket))
            pool_submit(request->pool = self->pool, &request->batch);
        else
            Py_CLEAR(ticket);
    }
    Py_DECREF(jobs);
    return ticket;
}

static PyObject *queue_write(PyObject *self, PyObject *jobs) {
    return submit((Queue *)self, jobs, parse_writes);
}

static PyObject *queue_read(PyObject *self, PyObject *jobs) {
    return submit((Queue *)self, jobs, parse_reads);
}

static PyObject *queue_sync(PyObject *self, PyObject *keys) {
    return submit((Queue *)self, keys, parse_syncs);
}

static PyObject *queue_wait(PyObject *object, PyObject *ticket) {
    Queue *self = (Queue *)object;
    struct request *request = request_of(ticket);
    if (!request || !usable(self)) return NULL;
    if (request->pool != self->pool)
        return PyErr_Format(PyExc_ValueError, "The ticket is from another queue.");
    // Taking the GIL back can take milliseconds, so check for completion before releasing it.
    for (bool over = pool_wait(self->pool, &request->batch, 0); !over;) {
        if (PyErr_CheckSignals() || !usable(self)) return NULL;
        Py_BEGIN_ALLOW_THREADS
        over = pool_wait(self->pool, &request->batch, SIGNAL_CHECK_MS);
        Py_END_ALLOW_THREADS
    }
    request_release(request);
    if (PySet_Discard(self->tickets, ticket) < 0) return NULL;
    struct outcome outcome = request->batch.outcome;
    bool wrote = request->batch.run == write_task && !outcome.problem;
    return Py_BuildValue("inKN", (int)outcome.problem, (Py_ssize_t)outcome.job,
                         (unsigned long long)outcome.detail,
                         wrote ? request_crcs(request) : Py_NewRef(Py_None));
}

static PyObject *queue_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    stop((Queue *)self);
    release_all((Queue *)self);
    return Py_NewRef(Py_None);
}

static PyObject *queue_moved(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(pool_moved(((Queue *)self)->pool));
}

static PyMethodDef queue_methods[] = {
    {"write", queue_write, METH_O, NULL},
    {"read", queue_read, METH_O, NULL},
    {"sync", queue_sync, METH_O, NULL},
    {"wait", queue_wait, METH_O, NULL},
    {"close", queue_close, METH_NOARGS, NULL},
    {"moved", queue_moved, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot queue_slots[] = {
    {Py_tp_new, queue_new},
    {Py_tp_dealloc, queue_dealloc},
    {Py_tp_methods, queue_methods},
    {0},
};

static PyType_Spec queue_spec = {
    .name = "jaxckpt._native.Queue",
    .basicsize = sizeof(Queue),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = queue_slots,
};

static PyObject *crc32c_by_variant(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    unsigned start = 0;
    if (!PyArg_ParseTuple(args, "y*|I", &view, &start)) return NULL;
    PyObject *crcs = PyDict_New();
    for (const struct crc32c_variant *variant = crc32c_variants(); crcs && variant->name; variant++) {
        PyObject *crc = PyLong_FromUnsignedLong(variant->run(start, view.buf, (size_t)view.len));
        if (!crc || PyDict_SetItemString(crcs, variant->name, crc)) Py_CLEAR(crcs);
        Py_XDECREF(crc);
    }
    PyBuffer_Release(&view);
    return crcs;
}

// Taking the GIL back can take milliseconds, so work of a few microseconds keeps it.
static PyThreadState *unlock_for(size_t bytes) { return bytes > 64 * KIB ? PyEval_SaveThread() : NULL; }

static void lock_again(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

static PyObject *block_crcs(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "y*", &view)) return NULL;
    size_t size = (size_t)view.len;
    PyObject *crcs = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(4 * blocks_in(size)));
    if (crcs) {
        uint8_t *next = (uint8_t *)PyBytes_AsString(crcs);
        PyThreadState *state = unlock_for(size);
        for (size_t at = 0; at < size; at += BLOCK) {
            uint32_t crc = crc32c(0, (const uint8_t *)view.buf + at, size - at < BLOCK ? size - at : BLOCK);
            for (int shift = 0; shift < 32; shift += 8) *next++ = (uint8_t)(crc >> shift);
        }
        lock_again(state);
    }
    PyBuffer_Release(&view);
    return crcs;
}

// With no `copy` to keep, the bytes pass through a tile in the CPU's first cache, so that they are read only once.
static bool check_blocks(const uint8_t *data, size_t size, uint8_t *copy, struct nonfinite pattern, uint8_t *crcs) {
    _Alignas(64) uint8_t tile[16 * KIB];
    bool found = false;
    for (size_t block = 0; block < size; block += BLOCK) {
        uint32_t crc = 0;
        for (size_t at = block, stop = lesser(block + BLOCK, size), step; at < stop; at += step) {
            step = lesser(stop - at, copy ? BLOCK : sizeof tile);
            found |= copy_and_check(copy ? copy + at : tile, data + at, step, pattern, &crc);
        }
        for (int shift = 0; shift < 32; shift += 8) *crcs++ = (uint8_t)(crc >> shift);
    }
    return found;
}

static PyObject *check_part(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer part, copy = {0};
    struct nonfinite pattern;
    if (!PyArg_ParseTuple(args, "y*O&|w*", &part, parse_pattern, &pattern, &copy)) return NULL;
    size_t size = (size_t)part.len;
    PyObject *result = NULL, *crcs = NULL;
    if (copy.obj && copy.len != part.len) {
        PyErr_SetString(PyExc_ValueError, "A copy must have the size of its part.");
    } else if ((crcs = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(4 * blocks_in(size))))) {
        uint8_t *into = (uint8_t *)PyBytes_AsString(crcs);
        PyThreadState *state = unlock_for(size);
        bool found = check_blocks(part.buf, size, copy.buf, pattern, into);
        lock_again(state);
        result = Py_BuildValue("NO", crcs, found ? Py_True : Py_False);
    }
    PyBuffer_Release(&part);
    PyBuffer_Release(&copy);
    return result;
}

static PyObject *split(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer block, planes;
    unsigned char width, gap;
    struct nonfinite pattern;
    if (!PyArg_ParseTuple(args, "y*w*bbO&", &block, &planes, &width, &gap, parse_pattern, &pattern)) return NULL;
    PyObject *found = NULL;
    if (is_width(width) && !(block.len % width) && planes.len >= block.len + width * gap) {
        size_t count = (size_t)block.len / width;
        PyThreadState *state = unlock_for((size_t)block.len);
        bool any = split_planes(&pattern, block.buf, count, width, (uint8_t *)planes.buf + gap, gap + count);
        lock_again(state);
        found = PyBool_FromLong(any);
    } else {
        PyErr_SetString(PyExc_ValueError, "A block must be whole elements, whose planes fit.");
    }
    PyBuffer_Release(&block);
    PyBuffer_Release(&planes);
    return found;
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list;
    Py_buffer block, views[8];
    const uint8_t *planes[8];
    if (!PyArg_ParseTuple(args, "O!w*", &PyList_Type, &list, &block)) return NULL;
    Py_ssize_t width = PyList_Size(list), held = 0;
    bool fits = is_width((size_t)width);
    for (; fits && held < width; held++) {
        PyObject *plane = PyList_GetItem(list, held);
        if (!plane || PyObject_GetBuffer(plane, &views[held], PyBUF_SIMPLE)) break;
        planes[held] = views[held].buf;
        fits = views[held].len * width == block.len;
    }
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "The planes must fill the block.");
    } else if (held == width) {
        PyThreadState *state = unlock_for((size_t)block.len);
        join_planes(planes, (size_t)(block.len / width), (unsigned)width, block.buf);
        lock_again(state);
    }
    while (held) PyBuffer_Release(&views[--held]);
    PyBuffer_Release(&block);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *huffman(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer plane, frame;
    if (!PyArg_ParseTuple(args, "y*w*", &plane, &frame)) return NULL;
    size_t length = 0;
    if (plane.len >= HUFFMAN_LEAST && plane.len <= HUFFMAN_MOST && frame.len >= 2 * plane.len) {
        PyThreadState *state = unlock_for((size_t)plane.len);
        length = huffman_frame(plane.buf, (size_t)plane.len, frame.buf);
        lock_again(state);
    }
    PyBuffer_Release(&plane);
    PyBuffer_Release(&frame);
    return PyLong_FromSize_t(length);
}

static int fill_module(PyObject *module) {
    PyObject *type = PyType_FromSpec(&queue_spec);
    if (!type) return -1;
    int result = PyModule_AddObjectRef(module, "Queue", type);
    Py_DECREF(type);
    return result;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "jaxckpt._native",
    .m_methods = (PyMethodDef[]){{"crc32c_by_variant", crc32c_by_variant, METH_VARARGS, NULL},
                                 {"block_crcs", block_crcs, METH_VARARGS, NULL},
                                 {"check_part", check_part, METH_VARARGS, NULL},
                                 {"split", split, METH_VARARGS, NULL},
                                 {"join", join, METH_VARARGS, NULL},
                                 {"huffman", huffman, METH_VARARGS, NULL},
                                 {0}},
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, fill_module}, {0}},
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
