// Turns Python's jobs into batches: checks every bound, and holds their buffers while threads use them.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "read.h"
#include "write.h"

// A batch with all that it points to. It starts zeroed, and is touched only with the GIL.
struct request {
    union {
        struct batch batch;
        struct write_batch write;
        struct read_batch read;
        struct sync_batch sync;
    };
    struct pool *pool;  // where it was submitted
    struct held *held;
    struct arena *arena;
};

// Each fills in `request` from a tuple of jobs, whose keys are below `root`. False means an exception is set.
typedef bool request_parser(struct request *request, PyObject *jobs, const char *root, enum direct direct);
request_parser parse_writes, parse_reads, parse_syncs;

// For PyArg_ParseTuple's "O&": a `NonFinite` of jaxckpt.format.dtypes, or None, as a `struct nonfinite`.
int parse_pattern(PyObject *object, void *pattern);

// The CRCs of a finished write, as a list of bytes.
PyObject *request_crcs(const struct request *request);

// Lets go of the buffers. The batch must be over, or never submitted.
void request_release(struct request *request);

void request_free(struct request *request);
