// Drives the engine without Python, for the sanitizers: `stress FOLDER`.
//
// It is linked with --wrap, so the engine's system calls come here first, and can be cut short or fail.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "crc32c.h"
#include "huffman.h"
#include "read.h"
#include "write.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), abort()))
#define SOURCE_SIZE (10 * MIB)
#define PARTS 1500

static const char *folder;
static uint8_t *source;

static _Thread_local uint64_t seed = 1;

static uint64_t below(uint64_t limit) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (seed >> 24) % limit;
}

// Faults

enum call { WRITE, READ, SYNC, CLOSE, CALLS };

static atomic_bool awkward, refusing_direct;
static atomic_int failure[CALLS], made[CALLS];

static bool fails(enum call call, int file) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    CHECK(sigismember(&blocked, SIGINT) && sigismember(&blocked, SIGTERM));
    CHECK(fcntl(file, F_GETFD) & FD_CLOEXEC);
    made[call]++;
    bool direct = call <= READ && fcntl(file, F_GETFL) & O_DIRECT;
    errno = failure[call];
    if (!errno && refusing_direct && direct) errno = EINVAL;
    if (!errno && awkward && call != CLOSE && !below(4)) errno = EINTR;
    return errno;
}

static size_t cut(size_t size) { return awkward && below(2) ? 1 + below(size) : size; }

ssize_t __real_pwritev(int, const struct iovec *, int, off_t);
ssize_t __real_pread(int, void *, size_t, off_t);
int __real_close(int);

ssize_t __wrap_pwritev(int file, const struct iovec *vectors, int count, off_t offset) {
    if (fails(WRITE, file)) return -1;
    struct iovec fewer[count = (int)cut((size_t)count)];
    memcpy(fewer, vectors, sizeof fewer);
    fewer[count - 1].iov_len = cut(fewer[count - 1].iov_len);
    return __real_pwritev(file, fewer, count, offset);
}

ssize_t __wrap_pread(int file, void *buffer, size_t size, off_t offset) {
    return fails(READ, file) ? -1 : __real_pread(file, buffer, cut(size), offset);
}

static bool old_kernel;

long __real_syscall(long, long, long, long, long);

long __wrap_syscall(long number, long a, long b, long c, long d) {
    return old_kernel ? (errno = ENOSYS, -1) : __real_syscall(number, a, b, c, d);
}

int __wrap_fsync(int file) { return fails(SYNC, file) ? -1 : 0; }

int __wrap_close(int file) {
    int error = fails(CLOSE, file) ? errno : 0;
    __real_close(file);
    return (errno = error) ? -1 : 0;
}

// Jobs

static char *new_path(void) {
    static atomic_int files;
    int number = files++;
    char *path;
    CHECK(asprintf(&path, "%s/%d/folder/%d", folder, number / 4, number) > 0);
    return path;
}

static struct outcome finish(struct pool *pool, struct batch *batch) {
    pool_submit(pool, batch);
    while (!pool_wait(pool, batch, 1)) continue;
    return batch->outcome;
}

static struct outcome write_file(struct pool *pool, struct write_job job, enum direct direct) {
    struct write_batch batch = {{.run = write_task, .tasks = 1}, &job, direct};
    return finish(pool, &batch.batch);
}

static struct outcome read_all(struct pool *pool, struct read_job *jobs, size_t count, enum direct direct) {
    struct read_span *spans = calloc(plan_reads(jobs, count, NULL), sizeof *spans);
    struct read_batch batch = {
        {.run = read_task, .tasks = plan_reads(jobs, count, spans)}, jobs, spans, direct};
    struct outcome outcome = finish(pool, &batch.batch);
    free(spans);
    return outcome;
}

// Some rows of a range, into an allocation of exactly their size.
struct rows {
    struct copy copy;
    struct axis axes[2], outer, inner;
};

static struct copy choose_rows(struct rows *rows, uint64_t length) {
    uint64_t start = below(2) * below(length), room = length - start;
    uint64_t row = below(3) ? 1 + below(below(2) ? room : lesser(room, 9)) : room;
    uint64_t inner_from = row + below(2) * below(3000), inner = 1 + below((room - row) / inner_from + 1);
    uint64_t span = (inner - 1) * inner_from + row;
    uint64_t outer_from = span + below(2) * below(3000), outer = 1 + below((room - span) / outer_from + 1);
    rows->axes[0] = rows->outer = (struct axis){outer, outer_from, (ptrdiff_t)(inner * row)};
    rows->axes[1] = rows->inner = (struct axis){inner, inner_from, (ptrdiff_t)row};
    struct copy copy = rows->copy = (struct copy){malloc(outer * inner * row), start, 0, row, rows->axes, 2};
    CHECK(copy_prepare(&copy, length));
    return copy;
}

static void check_rows(const struct rows *rows, const uint8_t *range) {
    const uint8_t *found = rows->copy.destination, *first = range + rows->copy.start;
    for (uint64_t i = 0; i < rows->outer.count; i++)
        for (uint64_t j = 0; j < rows->inner.count; j++, found += rows->copy.row)
            CHECK(!memcmp(found, first + i * rows->outer.from + j * rows->inner.from, rows->copy.row));
}

// Writes a file of a few large parts or many small ones, and reads some of each back. False if cancelled.
static bool round_trip(struct pool *pool) {
    struct part parts[PARTS];
    struct read_job reads[PARTS];
    struct copy copies[PARTS];
    struct rows rows[PARTS];
    uint8_t crcs[4 * PARTS], nonfinite[PARTS];
    size_t count = below(2) ? PARTS : 1 + below(2), most = count == PARTS ? 600 : SOURCE_SIZE / count;
    char *path = new_path();
    for (size_t i = 0, offset = 0, block = 0; i < count; i++) {
        size_t size = 1 + below(most);
        nonfinite[i] = 0;
        parts[i] = (struct part){source + below(SOURCE_SIZE - size + 1), size, nonfinite_of(1, 255, 7),
                                 &nonfinite[i]};
        copies[i] = choose_rows(&rows[i], size);
        reads[i] = (struct read_job){path, offset, size, crcs + 4 * block, &copies[i], 1};
        offset += size;
        block += blocks_in(size);
    }
    struct outcome outcome = write_file(pool, (struct write_job){path, parts, count, crcs}, below(3));
    if (!outcome.problem) outcome = read_all(pool, reads, count, below(3));
    CHECK(outcome.problem == FINE || outcome.problem == CANCELLED);
    for (size_t i = 0; i < count; i++) {
        if (!outcome.problem) check_rows(&rows[i], parts[i].data);
        if (!outcome.problem) CHECK(nonfinite[i] == !!memchr(parts[i].data, 7, parts[i].size));
        free(rows[i].copy.destination);
    }
    unlink(path);
    free(path);
    return !outcome.problem;
}

// Checks

static atomic_int clients, trips;

static void *client(void *pool) {
    seed = (uint64_t)++clients;
    while (round_trip(pool)) trips++;
    pool_stop(pool);
    return NULL;
}

// Several threads share a pool until it is stopped under them.
static void share_a_pool(size_t threads, int rounds) {
    struct pool *pool = pool_start(threads);
    pthread_t ids[3];
    trips = 0;
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(&ids[i], NULL, client, pool));
    while (trips < rounds) usleep(200);
    pool_stop(pool);
    for (int i = 0; i < 3; i++) pthread_join(ids[i], NULL);
    pool_free(pool);
}

// A failure is reported with its errno, and the call is not made again.
static void fail_each_call(void) {
    struct pool *pool = pool_start(2);
    const int errors[] = {[WRITE] = ENOSPC, [READ] = EIO, [SYNC] = EIO, [CLOSE] = EDQUOT};
    for (enum call call = 0; call < CALLS; call++) {
        uint8_t crc[4];
        struct write_job job = {new_path(), &(struct part){.data = source, .size = MIB}, 1, crc};
        made[call] = 0;
        failure[call] = errors[call];
        struct outcome outcome = write_file(pool, job, DIRECT_WHERE_FASTER);
        if (call == READ) outcome = read_all(pool, &(struct read_job){job.path, 0, MIB, crc, NULL, 0}, 1, 0);
        CHECK(outcome.problem == OS_ERROR && outcome.detail == (uint64_t)errors[call] && made[call] == 1);
        failure[call] = 0;
        free(job.path);
    }
    for (const int *error = (int[]){EINVAL, ENOTSUP, EIO, 0}; (failure[SYNC] = *error); error++) {
        struct sync_batch batch = {{.run = sync_task, .tasks = 1}, (char **)&folder};
        made[SYNC] = 0;
        CHECK(finish(pool, &batch.batch).problem == (*error == EIO ? OS_ERROR : FINE) && made[SYNC] == 1);
    }
    pool_free(pool);
}

// Some mounts accept O_DIRECT and use the cache all the same. They also accept a misaligned read.
static bool really_direct(int file) {
    uint8_t byte;
    return set_direct(file, true) && __real_pread(file, &byte, 1, 1) < 0;
}

// On a local disk, large files are written and read past the page cache, and the engine can tell what is in
// it.
static void bypass_the_cache(void) {
    struct pool *pool = pool_start(1);
    for (int round = 0; round < 2; round++) {
        old_kernel = !round;
        uint8_t crc[4];
        struct write_job job = {new_path(), &(struct part){.data = source, .size = MIB}, 1, crc};
        struct read_job read = {job.path, 0, MIB, crc, NULL, 0};
        CHECK(!write_file(pool, job, DIRECT_WHERE_FASTER).problem);
        CHECK(!read_all(pool, &read, 1, DIRECT_WHERE_FASTER).problem);
        int file = open_file(job.path, O_RDONLY);
        if (on_local_disk(file) && really_direct(file)) CHECK(only_on_local_disk(file, 0, MIB));
        CHECK(!read_all(pool, &read, 1, DIRECT_NEVER).problem);
        CHECK(!only_on_local_disk(file, 0, MIB));
        __real_close(file);
        free(job.path);
    }
    pool_free(pool);
}

// The ranges end where the allocation does, so a variant that reads too far is caught.
static void compare_crc_variants(void) {
    for (size_t size = 0; size < 40000; size += 1 + size / 20)
        for (const struct crc32c_variant *variant = crc32c_variants(); variant->name; variant++)
            CHECK(variant->run(7, source + SOURCE_SIZE - size, size) ==
                  crc32c(7, source + SOURCE_SIZE - size, size));
}

// Each copies finite floats, and then the same with an infinity at some place.
static void compare_copy_variants(void) {
    struct nonfinite pattern = nonfinite_of(4, 0x7f800000, 0x7f800000);
    for (size_t count = 1; count < 10000; count += 1 + count / 40) {
        uint32_t *data = malloc(4 * count), *copy = malloc(4 * count);
        for (size_t i = 0; i < count; i++) data[i] = ((uint32_t *)source)[i] & ~0x00800000u;
        for (int infinite = 0; infinite < 2; infinite++) {
            if (infinite) data[below(count)] = 0xff800000;
            for (const struct crc32c_variant *variant = crc32c_variants(); variant->name; variant++) {
                uint32_t crc = 7;
                memset(copy, 0, 4 * count);
                CHECK(variant->copy((uint8_t *)copy, (uint8_t *)data, 4 * count, pattern, &crc) == infinite);
                CHECK(!memcmp(copy, data, 4 * count) && crc == crc32c(7, (uint8_t *)data, 4 * count));
                CHECK(!variant->copy((uint8_t *)copy, (uint8_t *)data, 4 * count, nonfinite_of(1, 0, 0), &crc));
            }
        }
        free(data);
        free(copy);
    }
}

// The plane and the frame end where their allocations do. Long codes are common where the sample did not look.
static void code_planes(void) {
    for (size_t size = HUFFMAN_LEAST; size <= HUFFMAN_MOST; size = size * 3 + 1) {
        uint8_t *plane = malloc(size), *frame = malloc(2 * size);
        for (unsigned mask = 0; mask < 256; mask = 2 * mask + 1) {
            for (size_t i = 0; i < size; i++) plane[i] = i % 832 < 64 ? source[i] & 1 : source[i] & mask;
            CHECK(huffman_frame(plane, size, frame) < size);
        }
        free(plane);
        free(frame);
    }
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    folder = arguments[1];
    source = malloc(SOURCE_SIZE);
    for (size_t i = 0; i < SOURCE_SIZE / 4; i++) ((uint32_t *)source)[i] = (uint32_t)below(UINT32_MAX);
    compare_crc_variants();
    compare_copy_variants();
    code_planes();
    fail_each_call();
    bypass_the_cache();
    share_a_pool(4, 12);
    for (size_t threads = 1; threads < 5; threads++) share_a_pool(threads, 0);
    awkward = true;
    share_a_pool(3, 12);
    refusing_direct = true;
    share_a_pool(2, 8);
    free(source);
    puts("passed");
}
