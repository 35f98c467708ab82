// Writes a Zstandard frame that only Huffman-codes its bytes, for a plane of exponents.
//
// libzstd takes about twice as long over such a plane: it looks for matches, copies the bytes, counts all of
// them, and builds a code for each block. Here one code, from a sample, serves the whole frame.
// The section numbers are those of RFC 8878.
#include "huffman.h"

#include <stdbool.h>
#include <string.h>

#include "variants.h"

#define LONGEST 11             // bits in a code
#define BLOCK_SYMBOLS 65536    // few enough that the longest codes still fit a block
#define SAMPLED_RUN 64         // bytes
#define SAMPLED_EVERY (13 * SAMPLED_RUN)
#define NO_CODE 0x100

// Bits are written from the low end, and read back from the last one written.
struct bits {
    uint8_t *at;
    uint64_t pending;
    unsigned count;
};

// At most 56 bits. It stores 8 bytes whatever the count.
INLINE void put(struct bits *bits, uint64_t value, unsigned count) {
    bits->pending |= value << bits->count;
    memcpy(bits->at, &bits->pending, 8);
    count += bits->count;
    bits->at += count / 8;
    bits->pending >>= count & 56;
    bits->count = count % 8;
}

INLINE uint8_t *finish(struct bits *bits) {
    put(bits, 1, 1);
    return bits->at + (bits->count > 0);
}

// Gives each counted byte a weight: its share of the codes is in proportion to 2^weight (4.2.1). All begin with
// the least share, and the one that gains most for the room doubles its own, until there is no room left.
static void choose_weights(const uint32_t *counts, uint8_t *weights) {
    uint8_t used[256];
    unsigned total = 0, least = LONGEST;
    for (unsigned byte = 0; byte < 256; byte++)
        if ((weights[byte] = counts[byte] > 0)) used[total++] = (uint8_t)byte;
    for (unsigned room = (1 << LONGEST) - total; room;) {
        uint64_t greatest = 0;
        unsigned best = 0;
        for (unsigned i = 0; i < total; i++) {
            unsigned weight = weights[used[i]];
            uint64_t gain = (uint64_t)counts[used[i]] << (LONGEST - weight);
            if (gain > greatest && weight < LONGEST && 1u << (weight - 1) <= room) greatest = gain, best = used[i];
        }
        room -= 1u << (weights[best]++ - 1);
    }
    for (unsigned i = 0; i < total; i++) least = weights[used[i]] < least ? weights[used[i]] : least;
    for (unsigned i = 0; i < total; i++) weights[used[i]] -= (uint8_t)(least - 1);  // the format's least is 1
}

// Each entry has its code in the top bits, and the code's length in the lowest byte (4.2.1.3).
static void assign_codes(const uint8_t *weights, uint64_t *codes) {
    unsigned next[LONGEST + 2] = {0};
    for (unsigned byte = 0; byte < 256; byte++)
        if (weights[byte]) next[weights[byte] + 1] += 1u << (weights[byte] - 1);
    for (unsigned weight = 1; weight <= LONGEST; weight++) next[weight + 1] += next[weight];
    unsigned longest = (unsigned)__builtin_ctz(next[LONGEST + 1]);
    for (unsigned byte = 0; byte < 256; byte++) {
        unsigned weight = weights[byte];
        codes[byte] = weight ? (uint64_t)next[weight] << (64 - longest) | (longest + 1 - weight) : NO_CODE | 1;
        if (weight) next[weight] += 1u << (weight - 1);
    }
}

// Writes the weights, coded with a fixed FSE table of 32 states (4.2.1.2). Returns their end, or NULL.
static uint8_t *describe(const uint8_t *weights, uint8_t *out) {
    static const uint8_t states_of[LONGEST + 1] = {12, 6, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1};
    static const uint8_t table[] = {0xd0, 0x8e, 0x66, 0x92, 0xa4, 0x03};  // the line above, as 4.1.1 stores it
    uint8_t state_for[LONGEST + 1][32], offset_for[LONGEST + 1][32], bits_of[32], weight_of[32], next[LONGEST + 1];
    for (unsigned weight = 0, state = 0; weight <= LONGEST; weight++)
        for (unsigned i = 0; i < states_of[weight]; i++, state = (state + 23) % 32) weight_of[state] = (uint8_t)weight;
    // Invert the decoder's table: which state gives this weight and can lead to that state, and by which bits.
    memcpy(next, states_of, sizeof next);
    for (unsigned state = 0; state < 32; state++) {
        unsigned weight = weight_of[state], number = next[weight]++;
        bits_of[state] = (uint8_t)(__builtin_clz(number) - __builtin_clz(32));
        for (unsigned offset = 0; offset < 1u << bits_of[state]; offset++) {
            unsigned to = (number << bits_of[state]) - 32 + offset;
            state_for[weight][to] = (uint8_t)state, offset_for[weight][to] = (uint8_t)offset;
        }
    }
    unsigned count = 255, states[2] = {0, 0};  // two take turns
    while (!weights[count]) count--;           // the last weight is implied
    memcpy(out + 1, table, sizeof table);
    struct bits bits = {out + 1 + sizeof table, 0, 0};
    for (unsigned i = count; i--;) {
        unsigned to = states[i % 2], state = states[i % 2] = state_for[weights[i]][to];
        if (i + 2 < count) put(&bits, offset_for[weights[i]][to], bits_of[state]);
    }
    put(&bits, states[0] << 5 | states[1], 10);
    uint8_t *end = finish(&bits);
    *out = (uint8_t)(end - out - 1);
    return end - out <= 128 ? end : NULL;
}

// Writes up to five codes, last byte first. The lengths gather in the low bits, which the codes do not reach.
INLINE uint64_t put_codes(struct bits *bits, const uint64_t *codes, const uint8_t *data, unsigned count) {
    uint64_t joined = 0, length = 0;
    while (count--) {
        uint64_t code = codes[data[count]];
        joined = joined >> (code & 63) | code;
        length += code;
    }
    put(bits, joined >> (-length & 63), length & 63);
    return length;
}

// Returns the stream's end (4.2.2), or NULL if a byte has no code.
INLINE uint8_t *stream(const uint64_t *codes, const uint8_t *data, size_t size, uint8_t *out) {
    struct bits bits = {out, 0, 0};
    uint64_t lengths = 0;
    for (; size > 5; size -= 5) lengths |= put_codes(&bits, codes, data + size - 5, 5);
    lengths |= put_codes(&bits, codes, data, (unsigned)size);
    return lengths & 7 * NO_CODE ? NULL : finish(&bits);
}

WIDEST(uint8_t *, stream, (const uint64_t *codes, const uint8_t *data, size_t size, uint8_t *out), codes, data,
       size, out)

// Blocks of literals in four streams, with no sequences (3.1.1.3). Only the first describes the code.
static size_t write_frame(const uint32_t *counts, const uint8_t *data, size_t size, uint8_t *frame) {
    uint8_t weights[256];
    uint64_t codes[256];
    choose_weights(counts, weights);
    assign_codes(weights, codes);
    memcpy(frame, "\x28\xb5\x2f\xfd\xa0", 5);  // one segment, with a size of four bytes
    memcpy(frame + 5, &size, 4);
    uint8_t *at = frame + 9;
    for (size_t done = 0, left = (size - 1) / BLOCK_SYMBOLS + 1; left; left--) {
        size_t count = (size - done) / left, quarter = (count + 3) / 4;
        uint8_t *block = at, *jumps = done ? block + 8 : describe(weights, block + 8);
        if (!jumps) return 0;
        at = jumps + 6;
        for (size_t i = 0; i < 4; i++) {
            uint8_t *end = stream_widest(codes, data + done + i * quarter, i < 3 ? quarter : count - 3 * quarter, at);
            if (!end) return 0;
            if (i < 3) memcpy(jumps + 2 * i, &(uint16_t){(uint16_t)(end - at)}, 2);
            at = end;
        }
        uint64_t literals = (done ? 3 : 2) | 3 << 2 | (uint64_t)count << 4 | (uint64_t)(at - block - 8) << 22;
        *at++ = 0;
        uint64_t headers = (left == 1) | 2 << 1 | (uint64_t)(at - block - 3) << 3 | literals << 24;
        memcpy(block, &headers, 8);
        done += count;
    }
    return (size_t)(at - frame);
}

// Bytes near a counted one get a code too, since a sample misses the rarest exponents, which are mostly small
// ones. So do both zeros.
static void count_bytes(const uint8_t *data, size_t size, size_t every, uint32_t *counts) {
    uint32_t seen[4][256] = {{0}};  // several, so that equal bytes in a row do not wait for each other
    for (size_t start = 0; start < size; start += every)
        for (size_t i = start; i < start + SAMPLED_RUN && i < size; i++) seen[i % 4][data[i]]++;
    memset(counts, 0, 256 * sizeof *counts);
    counts[0x00] = counts[0x80] = 1;
    for (int byte = 0; byte < 256; byte++) {
        uint32_t count = seen[0][byte] + seen[1][byte] + seen[2][byte] + seen[3][byte];
        for (int near = -6; count && near <= 2; near++) counts[(uint8_t)(byte + near)] |= 1;
        counts[byte] += 16 * count;
    }
}

size_t huffman_frame(const uint8_t *data, size_t size, uint8_t *frame) {
    uint32_t counts[256];
    count_bytes(data, size, size > BLOCK_SYMBOLS ? SAMPLED_EVERY : SAMPLED_RUN, counts);
    size_t length = write_frame(counts, data, size, frame);
    if (!length && size > BLOCK_SYMBOLS) {
        count_bytes(data, size, SAMPLED_RUN, counts);
        length = write_frame(counts, data, size, frame);
    }
    return length < size ? length : 0;
}
