// Writes, checksums and syncs new files, and syncs folders.
#define _GNU_SOURCE
#include "write.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "crc32c.h"

#define SLICE (256 * KIB)        // stays in the CPU's cache until the kernel has copied it
#define DIRECT_FROM (256 * KIB)  // smaller files measured about the same either way

// A file being written. Bytes collect in the worker's scratch buffer until it holds `capacity` of them.
struct output {
    struct worker *worker;
    int file;
    bool direct;
    uint64_t written;
    size_t waiting, capacity;
};

// The functions below return 0 or an errno.

static int make_parent(char *path) {
    char *slash = strrchr(path, '/');
    if (!slash || slash == path) return ENOENT;
    *slash = '\0';
    int error = 0;
    for (bool climbed = false;;) {
        error = mkdir(path, 0777) && errno != EEXIST ? errno : 0;
        if (error == EINTR) continue;
        if (error != ENOENT || climbed || (error = make_parent(path))) break;
        climbed = true;
    }
    *slash = '/';
    return error;
}

static int create(char *path, int *file) {
    const int flags = O_WRONLY | O_CREAT | O_EXCL;
    if ((*file = open_file(path, flags)) >= 0) return 0;
    int error = errno == ENOENT ? make_parent(path) : errno;
    if (error) return error;
    return (*file = open_file(path, flags)) >= 0 ? 0 : errno;
}

static int write_all(struct output *out, const uint8_t *data, size_t size) {
    while (size) {
        ssize_t result = pwritev(out->file, &(struct iovec){(void *)data, size}, 1, (off_t)out->written);
        if (result < 0) {
            if (errno == EINTR) continue;
            if (!out->direct || !direct_refused(errno)) return errno;
            out->direct = set_direct(out->file, false);
            continue;
        }
        if (!result) return EIO;  // trying again would never end
        size_t done = (size_t)result;
        out->written += done;
        worker_moved(out->worker, done);
        data += done;
        size -= done;
    }
    return 0;
}

static int flush(struct output *out) {
    // The end of a file is seldom a whole sector, so it goes through the page cache.
    size_t tail = out->direct ? out->waiting % SECTOR : 0, size = out->waiting - tail;
    out->waiting = 0;
    if (worker_cancelled(out->worker)) return ECANCELED;
    int error = write_all(out, out->worker->scratch, size);
    if (error || !tail) return error;
    out->direct = set_direct(out->file, false);
    return write_all(out, out->worker->scratch + size, tail);
}

static int advance(struct output *out, size_t size) {
    out->waiting += size;
    return out->waiting == out->capacity ? flush(out) : 0;
}

// Another thread may be changing the part, so the CRC, the search and the file all use one private copy.
static void copy_checked(uint8_t *copy, const struct part *part, size_t at, size_t size, uint32_t *crc) {
    if (copy_and_check(copy, part->data + at, size, part->pattern, crc)) *part->nonfinite = 1;
}

// Steps are multiples of 8 bytes, so that none cuts an element.
static int append_block(struct output *out, const struct part *part, size_t at, uint32_t *crc) {
    int error = 0;
    for (size_t stop = lesser(at + BLOCK, part->size), step; at < stop && !error; at += step) {
        step = lesser(stop - at, (out->capacity - out->waiting) / 8 * 8);
        if (step) {
            copy_checked(out->worker->scratch + out->waiting, part, at, step, crc);
            error = advance(out, step);
        } else {  // after a part of an odd size, the buffer ends inside these bytes
            uint8_t word[8];
            copy_checked(word, part, at, step = lesser(stop - at, 8), crc);
            for (size_t i = 0; i < step && !error; i++) {
                out->worker->scratch[out->waiting] = word[i];
                error = advance(out, 1);
            }
        }
    }
    return error;
}

static int write_parts(struct output *out, const struct write_job *job) {
    uint8_t *crcs = job->crcs;
    for (const struct part *part = job->parts; part < job->parts + job->part_count; part++) {
        for (size_t at = 0; at < part->size; at += BLOCK) {
            uint32_t crc = 0;
            int error = append_block(out, part, at, &crc);
            if (error) return error;
            for (int shift = 0; shift < 32; shift += 8) *crcs++ = (uint8_t)(crc >> shift);
        }
    }
    return flush(out);
}

// Direct I/O avoids filling and writing back the page cache, which takes most of a save's CPU time.
static bool wants_direct(enum direct direct, int file, const struct write_job *job) {
    if (direct != DIRECT_WHERE_FASTER) return direct == DIRECT_WHERE_ALLOWED;
    uint64_t size = 0;
    for (size_t i = 0; i < job->part_count; i++) size += job->parts[i].size;
    return size >= DIRECT_FROM && on_local_disk(file);
}

static struct outcome outcome_of(const struct worker *worker, int error) {
    if (error == ECANCELED && worker_cancelled(worker)) return (struct outcome){.problem = CANCELLED};
    return (struct outcome){error ? OS_ERROR : FINE, worker->task, (uint64_t)error};
}

struct outcome write_task(struct worker *worker) {
    const struct write_batch *batch = (const struct write_batch *)worker->batch;
    const struct write_job *job = &batch->jobs[worker->task];
    struct output out = {.worker = worker};
    int error = create(job->path, &out.file);
    if (error) return outcome_of(worker, error);
    out.direct = wants_direct(batch->direct, out.file, job) && set_direct(out.file, true);
    out.capacity = out.direct ? SCRATCH : SLICE;
    error = write_parts(&out, job);
    if (!error) error = sync_file(out.file);
    // Network filesystems can report a lost write here. EINTR loses nothing, since the file is synced.
    if (close(out.file) && !error && errno != EINTR) error = errno;
    return outcome_of(worker, error);
}

struct outcome sync_task(struct worker *worker) {
    const struct sync_batch *batch = (const struct sync_batch *)worker->batch;
    int folder = open_file(batch->paths[worker->task], O_RDONLY | O_DIRECTORY);
    if (folder < 0) return outcome_of(worker, errno);
    int error = sync_file(folder);
    close(folder);
    // Some filesystems have no way to sync a folder, and say so.
    return outcome_of(worker, error == EINVAL || error == ENOTSUP ? 0 : error);
}
