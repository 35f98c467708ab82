// Copies pieces of a range of bytes to their places in strided arrays.
#include "scatter.h"

#include <string.h>

bool copy_prepare(struct copy *copy, uint64_t length) {
    if (copy->start > length || copy->row > length - copy->start) return false;
    uint64_t room = length - copy->start, span = copy->row;
    struct axis *end = copy->axes + copy->axis_count, *kept = end;
    for (int i = copy->axis_count - 1; i >= 0; i--) {
        struct axis axis = copy->axes[i];
        if (axis.count == 1) continue;
        if (axis.from < span || axis.count - 1 > (room - span) / axis.from) return false;
        span += (axis.count - 1) * axis.from;
        if (kept == end && axis.from == copy->row && (uint64_t)axis.to == copy->row)
            copy->row *= axis.count;
        else if (kept < end && axis.from == kept->count * kept->from &&
                 (uint64_t)axis.to == kept->count * (uint64_t)kept->to)
            kept->count *= axis.count;
        else
            *--kept = axis;
    }
    copy->axes = kept;
    copy->axis_count = (int)(end - kept);
    copy->stop = copy->start + span;
    return true;
}

uint8_t *copy_home(const struct copy *copy, uint64_t start, uint64_t stop) {
    if (start < copy->start || stop > copy->stop) return NULL;
    uint64_t at = start - copy->start;
    uint8_t *home = copy->destination;
    for (const struct axis *axis = copy->axes; axis < copy->axes + copy->axis_count; axis++) {
        uint64_t index = at / axis->from;
        if (index >= axis->count) return NULL;
        at -= index * axis->from;
        home += (ptrdiff_t)index * axis->to;
    }
    return at + (stop - start) <= copy->row ? home + at : NULL;
}

static inline void copy_each(uint8_t *to, const uint8_t *from, struct axis axis, size_t row) {
    for (uint64_t i = 0; i < axis.count; i++) memcpy(to + (ptrdiff_t)i * axis.to, from + i * axis.from, row);
}

static void copy_rows(uint8_t *to, const uint8_t *from, struct axis axis, size_t row) {
    switch (row) {  // a constant size turns the call into a move, for rows of one element
        case 1: copy_each(to, from, axis, 1); break;
        case 2: copy_each(to, from, axis, 2); break;
        case 4: copy_each(to, from, axis, 4); break;
        case 8: copy_each(to, from, axis, 8); break;
        default: copy_each(to, from, axis, row);
    }
}

struct piece {
    const uint8_t *data;
    uint64_t start, stop;
};

// Copies the sub-array below `depth` axes that starts at byte `at` of the range, before the piece's end.
static void scatter_below(const struct copy *copy, int depth, uint64_t at, uint8_t *to, struct piece piece) {
    if (depth == copy->axis_count) {
        uint64_t start = at > piece.start ? at : piece.start;
        uint64_t stop = at + copy->row < piece.stop ? at + copy->row : piece.stop;
        if (start >= stop) return;
        const uint8_t *from = piece.data + (start - piece.start);
        if (to + (start - at) != from) memcpy(to + (start - at), from, stop - start);  // else read in place
        return;
    }
    struct axis axis = copy->axes[depth];
    uint64_t first = piece.start > at ? (piece.start - at) / axis.from : 0;
    uint64_t last = (piece.stop - 1 - at) / axis.from;
    if (last >= axis.count) last = axis.count - 1;
    for (uint64_t i = first; i <= last; i++) {
        if (depth == copy->axis_count - 1 && first < i && i < last) {  // these rows lie wholly in the piece
            copy_rows(to + (ptrdiff_t)i * axis.to, piece.data + (at + i * axis.from - piece.start),
                      (struct axis){last - i, axis.from, axis.to}, copy->row);
            i = last;
        }
        scatter_below(copy, depth + 1, at + i * axis.from, to + (ptrdiff_t)i * axis.to, piece);
    }
}

void copy_scatter(const struct copy *copy, const uint8_t *data, uint64_t start, uint64_t stop) {
    if (start < copy->stop && copy->start < stop)
        scatter_below(copy, 0, copy->start, copy->destination, (struct piece){data, start, stop});
}
