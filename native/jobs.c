// Turns Python's jobs into batches: checks every bound, and holds their buffers while threads use them.
#include "jobs.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

// A request makes thousands of small allocations, which are all freed together.
struct arena {
    struct arena *next;
    size_t left;
    alignas(max_align_t) uint8_t bytes[];
};

struct held {
    struct held *next;
    Py_buffer view;
};

// Zeroed memory that lasts as long as the request.
static void *allocate(struct request *request, size_t count, size_t each) {
    if (count > SIZE_MAX / 2 / each) return PyErr_NoMemory();
    size_t size = (count * each + alignof(max_align_t) - 1) / alignof(max_align_t) * alignof(max_align_t);
    if (!request->arena || request->arena->left < size) {
        size_t room = size > 16 * KIB ? size : 16 * KIB;
        struct arena *arena = calloc(1, sizeof *arena + room);
        if (!arena) return PyErr_NoMemory();
        arena->next = request->arena;
        arena->left = room;
        request->arena = arena;
    }
    return request->arena->bytes + (request->arena->left -= size);
}

static Py_buffer *hold(struct request *request, PyObject *object, int flags) {
    struct held *held = allocate(request, 1, sizeof *held);
    if (!held || PyObject_GetBuffer(object, &held->view, flags)) return NULL;
    held->next = request->held;
    request->held = held;
    return &held->view;
}

void request_release(struct request *request) {
    while (request->held) {
        struct held *held = request->held;
        request->held = held->next;  // first, because releasing can run Python code, and so other threads
        PyBuffer_Release(&held->view);
    }
}

void request_free(struct request *request) {
    request_release(request);
    while (request->arena) {
        struct arena *arena = request->arena;
        request->arena = arena->next;
        free(arena);
    }
    free(request);
}

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool is_tuple(PyObject *object) {
    if (PyTuple_Check(object)) return true;
    PyErr_SetString(PyExc_TypeError, "Jobs and copies must be the named tuples of jaxckpt.storage.base.");
    return false;
}

static size_t count_of(PyObject *tuple) { return (size_t)PyTuple_Size(tuple); }

static PyObject *item_of(PyObject *tuple, size_t index) { return PyTuple_GetItem(tuple, (Py_ssize_t)index); }

static char *path_of(struct request *request, const char *root, PyObject *key) {
    PyObject *encoded;
    if (!PyUnicode_FSConverter(key, &encoded)) return NULL;
    const char *name = PyBytes_AsString(encoded);
    char *path = allocate(request, strlen(root) + strlen(name) + 2, 1);
    if (path) strcat(strcat(strcpy(path, root), *root && *name ? "/" : ""), name);
    Py_DECREF(encoded);
    return path;
}

// Writes

static size_t crc_bytes(const struct write_job *job) {
    size_t blocks = 0;
    for (size_t i = 0; i < job->part_count; i++) blocks += blocks_in(job->parts[i].size);
    return 4 * blocks;
}

static bool parse_parts(struct request *request, PyObject *parts, struct write_job *job) {
    job->part_count = count_of(parts);
    if (!(job->parts = allocate(request, job->part_count, sizeof *job->parts))) return false;
    for (size_t i = 0; i < job->part_count; i++) {
        Py_buffer *view = hold(request, item_of(parts, i), PyBUF_SIMPLE);
        if (!view) return false;
        job->parts[i] = (struct part){.data = view->buf, .size = (size_t)view->len};
    }
    return (job->crcs = allocate(request, crc_bytes(job), 1));
}

int parse_pattern(PyObject *object, void *pattern) {
    unsigned width = 1;
    unsigned long long mask = 0, value = 0;
    if (object != Py_None &&
        (!is_tuple(object) || !PyArg_ParseTuple(object, "IKK:NonFinite", &width, &mask, &value)))
        return false;
    if (!is_width(width)) return refuse("An element must have 1, 2, 4 or 8 bytes.");
    *(struct nonfinite *)pattern = nonfinite_of(width, mask, value);
    return true;
}

static bool parse_search(struct request *request, PyObject *search, struct write_job *job) {
    PyObject *patterns, *found;
    if (!is_tuple(search) || !PyArg_ParseTuple(search, "O!O:Search", &PyTuple_Type, &patterns, &found))
        return false;
    Py_buffer *view = hold(request, found, PyBUF_WRITABLE);
    if (!view) return false;
    if (count_of(patterns) != job->part_count || (size_t)view->len != job->part_count)
        return refuse("A search must have a pattern and a result for each part.");
    for (size_t i = 0; i < job->part_count; i++) {
        job->parts[i].nonfinite = (uint8_t *)view->buf + i;
        if (!parse_pattern(item_of(patterns, i), &job->parts[i].pattern)) return false;
    }
    return true;
}

static bool parse_write(struct request *request, PyObject *write, const char *root, struct write_job *job) {
    // `stable` makes no difference: copying while checksumming is no slower than not copying.
    PyObject *key, *parts, *stable, *search;
    if (!is_tuple(write) || !PyArg_ParseTuple(write, "OOOO:Write", &key, &parts, &stable, &search))
        return false;
    if (!(job->path = path_of(request, root, key)) || !(parts = PySequence_Tuple(parts))) return false;
    bool parsed = parse_parts(request, parts, job);
    Py_DECREF(parts);
    return parsed && (search == Py_None || parse_search(request, search, job));
}

bool parse_writes(struct request *request, PyObject *writes, const char *root, enum direct direct) {
    size_t count = count_of(writes);
    struct write_job *jobs = allocate(request, count, sizeof *jobs);
    if (!jobs) return false;
    for (size_t i = 0; i < count; i++)
        if (!parse_write(request, item_of(writes, i), root, &jobs[i])) return false;
    request->write = (struct write_batch){{.run = write_task, .tasks = count}, jobs, direct};
    return true;
}

PyObject *request_crcs(const struct request *request) {
    PyObject *list = PyList_New((Py_ssize_t)request->batch.tasks);
    for (size_t i = 0; list && i < request->batch.tasks; i++) {
        const struct write_job *job = &request->write.jobs[i];
        PyObject *crcs = PyBytes_FromStringAndSize((const char *)job->crcs, (Py_ssize_t)crc_bytes(job));
        if (!crcs || PyList_SetItem(list, (Py_ssize_t)i, crcs)) Py_CLEAR(list);
    }
    return list;
}

bool parse_syncs(struct request *request, PyObject *keys, const char *root, enum direct direct) {
    (void)direct;
    size_t count = count_of(keys);
    char **paths = allocate(request, count, sizeof *paths);
    if (!paths) return false;
    for (size_t i = 0; i < count; i++)
        if (!(paths[i] = path_of(request, root, item_of(keys, i)))) return false;
    request->sync = (struct sync_batch){{.run = sync_task, .tasks = count}, paths};
    return true;
}

// Reads

// Adds a copy to the job, unless it is empty.
static bool parse_copy(struct request *request, PyObject *object, struct read_job *job) {
    PyObject *destination, *strides;
    long long offset;
    if (!is_tuple(object) ||
        !PyArg_ParseTuple(object, "OLO!:Copy", &destination, &offset, &PyTuple_Type, &strides))
        return false;
    Py_buffer *view = hold(request, destination, PyBUF_STRIDES | PyBUF_WRITABLE);
    if (!view) return false;
    if (!view->len) return true;
    int last = view->ndim - 1;
    if (view->itemsize != 1 || last < 0 || last >= MAX_AXES || !view->strides ||
        (view->shape[last] > 1 && view->strides[last] != 1))
        return refuse("The destination of a copy must be an array of bytes whose last axis is contiguous.");
    if (PyTuple_Size(strides) != last) return refuse("A copy must have a stride for each axis but the last.");

    struct axis *axes = allocate(request, (size_t)last, sizeof *axes);
    if (!axes) return false;
    for (int i = 0; i < last; i++) {
        long long from = PyLong_AsLongLong(PyTuple_GetItem(strides, i));
        if (from == -1 && PyErr_Occurred()) return false;
        axes[i] = (struct axis){(uint64_t)view->shape[i], (uint64_t)from, view->strides[i]};
    }
    // Negative numbers turn into huge ones, which are outside any range.
    struct copy *copy = &job->copies[job->copy_count++];
    *copy = (struct copy){view->buf, (uint64_t)offset, 0, (uint64_t)view->shape[last], axes, last};
    return copy_prepare(copy, job->length) ||
           refuse("The bytes of a copy must ascend, inside the range read.");
}

static bool parse_copies(struct request *request, PyObject *copies, struct read_job *job) {
    if (!(job->copies = allocate(request, count_of(copies), sizeof *job->copies))) return false;
    for (size_t i = 0; i < count_of(copies); i++)
        if (!parse_copy(request, item_of(copies, i), job)) return false;
    return true;
}

static bool parse_read(struct request *request, PyObject *read, const char *root, struct read_job *job) {
    PyObject *key, *crcs, *copies, *leaf;
    long long offset, length;
    if (!is_tuple(read) ||
        !PyArg_ParseTuple(read, "OLLOOO:Read", &key, &offset, &length, &crcs, &copies, &leaf))
        return false;
    if (offset < 0 || length < 0) return refuse("The offset and length of a read must not be negative.");
    job->offset = (uint64_t)offset;
    job->length = (uint64_t)length;
    if (crcs != Py_None) {
        Py_buffer *view = hold(request, crcs, PyBUF_SIMPLE);
        if (!view) return false;
        if ((uint64_t)view->len != 4 * blocks_in(job->length))
            return refuse("A read must have one CRC for each block.");
        job->crcs = view->buf;
    }
    if (!(job->path = path_of(request, root, key)) || !(copies = PySequence_Tuple(copies))) return false;
    bool parsed = parse_copies(request, copies, job);
    Py_DECREF(copies);
    return parsed;
}

bool parse_reads(struct request *request, PyObject *reads, const char *root, enum direct direct) {
    size_t count = count_of(reads);
    struct read_job *jobs = allocate(request, count, sizeof *jobs);
    if (!jobs) return false;
    for (size_t i = 0; i < count; i++)
        if (!parse_read(request, item_of(reads, i), root, &jobs[i])) return false;
    struct read_span *spans = allocate(request, plan_reads(jobs, count, NULL), sizeof *spans);
    if (!spans) return false;
    size_t tasks = plan_reads(jobs, count, spans);
    request->read = (struct read_batch){{.run = read_task, .tasks = tasks}, jobs, spans, direct};
    return true;
}
