// CRC32C, by the fastest means that the CPU has.
//
// A CRC is a polynomial over GF(2) modulo the Castagnoli polynomial, held with x^0 in the top bit.
// Appending n zero bits multiplies it by x^n. Every table and constant below follows from that.
#include "crc32c.h"

#include <pthread.h>
#include <string.h>

#define POLYNOMIAL 0x82f63b78u
#define ONE 0x80000000u

static uint32_t times_x_to(uint32_t value, unsigned power) {
    while (power--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

// After a copy, keeps the compiler from reading the original in its place, which may have changed since.
#define forget_origin() __asm__ volatile("" ::: "memory")

static bool copy_then_check(uint8_t *copy, const uint8_t *data, size_t size, struct nonfinite pattern,
                            uint32_t *crc) {
    memcpy(copy, data, size);
    forget_origin();
    *crc = crc32c(*crc, copy, size);
    return any_nonfinite(&pattern, copy, size);
}

// Portable: eight table look-ups for eight bytes.

static uint32_t by_byte[8][256];

static uint32_t portable(uint32_t crc, const uint8_t *data, size_t size) {
    crc = ~crc;
    for (; size >= 8; data += 8, size -= 8)
        crc = by_byte[7][data[0] ^ (crc & 255)] ^ by_byte[6][data[1] ^ (crc >> 8 & 255)] ^
              by_byte[5][data[2] ^ (crc >> 16 & 255)] ^ by_byte[4][data[3] ^ (crc >> 24)] ^
              by_byte[3][data[4]] ^ by_byte[2][data[5]] ^ by_byte[1][data[6]] ^ by_byte[0][data[7]];
    for (; size; size--) crc = by_byte[0][*data++ ^ (crc & 255)] ^ (crc >> 8);
    return ~crc;
}

static void prepare_portable(void) {
    for (unsigned row = 0; row < 8; row++)
        for (unsigned byte = 0; byte < 256; byte++) by_byte[row][byte] = times_x_to(byte, 8 * (row + 1));
}

// The CPU's CRC instruction.

#if defined(__x86_64__)
#include <immintrin.h>
#define INSTRUCTION "sse4.2"
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define has_instruction() __builtin_cpu_supports("sse4.2")
#define add_word(crc, word) ((uint32_t)_mm_crc32_u64(crc, word))
#define add_byte _mm_crc32_u8

#elif defined(__AARCH64EL__) && (defined(__ARM_FEATURE_CRC32) || defined(__linux__))
#define INSTRUCTION "armv8"
#define WITH_INSTRUCTION
#ifdef __ARM_FEATURE_CRC32
#include <arm_acle.h>
#define has_instruction() 1
#define add_word __crc32cd
#define add_byte __crc32cb
#else
#include <sys/auxv.h>
#define has_instruction() (getauxval(AT_HWCAP) & HWCAP_CRC32)
// In assembly, because compilers disagree on how to enable the intrinsics for a single function.
static inline uint32_t add_word(uint32_t crc, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}
static inline uint32_t add_byte(uint32_t crc, uint8_t byte) {
    __asm__(".arch_extension crc\n\tcrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"(byte));
    return crc;
}
#endif
#endif

#ifdef INSTRUCTION
#define STREAM 4096
#define LINE 64

static uint32_t past_stream[32];  // what each bit of a CRC becomes after STREAM zero bytes

static uint32_t skip_stream(uint32_t crc) {
    uint32_t moved = 0;
    for (unsigned bit = 0; bit < 32; bit++) moved ^= past_stream[bit] & -(crc >> bit & 1);
    return moved;
}

static uint64_t word_at(const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

// The instruction takes three cycles but can start every cycle, so three streams run side by side.
WITH_INSTRUCTION static uint32_t three_streams(uint32_t crc, const uint8_t *data, size_t size) {
    crc = ~crc;
    for (; size >= 3 * STREAM; data += 3 * STREAM, size -= 3 * STREAM) {
        uint32_t second = 0, third = 0;
        for (size_t at = 0; at < STREAM; at += 8) {
            crc = add_word(crc, word_at(data + at));
            second = add_word(second, word_at(data + STREAM + at));
            third = add_word(third, word_at(data + 2 * STREAM + at));
        }
        crc = skip_stream(skip_stream(crc) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = add_word(crc, word_at(data));
    for (; size; size--) crc = add_byte(crc, *data++);
    return ~crc;
}

// The same, while copying and searching one cache line at a time. The loop mostly waits for memory, so all three
// take little longer than the CRC alone.
WITH_INSTRUCTION static bool three_copied(uint8_t *copy, const uint8_t *data, size_t size,
                                          struct nonfinite pattern, uint32_t *result) {
    uint32_t crc = ~*result;
    uint64_t __attribute__((vector_size(16))) words, found = {0};
    for (; size >= 3 * STREAM; copy += 3 * STREAM, data += 3 * STREAM, size -= 3 * STREAM) {
        uint32_t second = 0, third = 0;
        for (size_t line = 0; line < STREAM; line += LINE) {
#pragma GCC unroll 3
            for (size_t i = 0; i < 3; i++) {
                __builtin_prefetch((const void *)((uintptr_t)data + 3 * (STREAM + line) + i * LINE));
                memcpy(copy + i * STREAM + line, data + i * STREAM + line, LINE);
            }
            forget_origin();
            if (pattern.mask) {
#pragma GCC unroll 12
                for (size_t at = 0; at < 3 * LINE; at += sizeof words) {
                    memcpy(&words, copy + at / LINE * STREAM + line + at % LINE, sizeof words);
                    found |= MATCHES(pattern, words);
                }
            }
#pragma GCC unroll 8
            for (size_t at = line; at < line + LINE; at += 8) {
                crc = add_word(crc, word_at(copy + at));
                second = add_word(second, word_at(copy + STREAM + at));
                third = add_word(third, word_at(copy + 2 * STREAM + at));
            }
        }
        crc = skip_stream(skip_stream(crc) ^ second) ^ third;
    }
    *result = ~crc;
    return copy_then_check(copy, data, size, pattern, result) || (found[0] | found[1]) & pattern.highest;
}

static void prepare_streams(void) {
    past_stream[31] = times_x_to(ONE, 8 * STREAM);
    for (unsigned bit = 31; bit > 0; bit--) past_stream[bit - 1] = times_x_to(past_stream[bit], 1);
}
#endif

// Carry-less multiplication, 256 bytes at a step: twice as fast as three streams on a Zen 5.

#if defined(__x86_64__) && !defined(__APPLE__) && (__GNUC__ >= 9 || __clang_major__ >= 9)
#define WITH_FOLDING __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

static uint64_t past_256_bytes[2], past_128_bytes[2];

WITH_FOLDING static inline __m512i fold(__m512i sum, __m512i factors, const uint8_t *next) {
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sum, factors, 0x00),
                                     _mm512_clmulepi64_epi128(sum, factors, 0x11), _mm512_loadu_si512(next),
                                     0x96);  // the XOR of all three
}

// Shrinks the data to 256 bytes that have the same CRC.
WITH_FOLDING static uint32_t folding(uint32_t crc, const uint8_t *data, size_t size) {
    if (size < 512) return three_streams(crc, data, size);
    __m512i factors = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)past_256_bytes));
    __m512i a = _mm512_xor_si512(_mm512_loadu_si512(data), _mm512_maskz_set1_epi32(1, (int)~crc));
    __m512i b = _mm512_loadu_si512(data + 64);
    __m512i c = _mm512_loadu_si512(data + 128);
    __m512i d = _mm512_loadu_si512(data + 192);
    for (data += 256, size -= 256; size >= 256; data += 256, size -= 256) {
        a = fold(a, factors, data);
        b = fold(b, factors, data + 64);
        c = fold(c, factors, data + 128);
        d = fold(d, factors, data + 192);
    }
    __m512i rest[] = {a, b, c, d};
    return three_streams(three_streams(~0u, (const uint8_t *)rest, sizeof rest), data, size);
}

// Without AVX-512, as on a Zen 3, folding is only as fast as the CRC instruction. But other units of the CPU
// run it, so each of the two takes half of the data.
#define WITH_BOTH __attribute__((target("sse4.2,avx2,vpclmulqdq")))

WITH_BOTH static inline __m256i fold_half(__m256i sum, __m256i factors, __m256i next) {
    return _mm256_clmulepi64_epi128(sum, factors, 0x00) ^ _mm256_clmulepi64_epi128(sum, factors, 0x11) ^ next;
}

WITH_BOTH static uint32_t half_folded(uint32_t crc, const uint8_t *data, size_t size) {
    __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)past_128_bytes));
    for (; size >= 8 * STREAM; data += 8 * STREAM, size -= 8 * STREAM) {
        __m256i sums[4] = {0}, first = _mm256_setr_epi32((int)~crc, 0, 0, 0, 0, 0, 0, 0);
        uint32_t streams[4] = {0};
        for (size_t at = 0; at < STREAM; at += 32) {
#pragma GCC unroll 4
            for (size_t i = 0; i < 4; i++) {
                sums[i] = fold_half(sums[i], factors, _mm256_loadu_si256((const __m256i *)(data + 4 * at) + i));
#pragma GCC unroll 4
                for (size_t n = 0; n < 4; n++)
                    streams[n] = add_word(streams[n], word_at(data + (4 + n) * STREAM + at + 8 * i));
            }
            if (!at) sums[0] ^= first;
        }
        __m256i rest[] = {sums[0], sums[1], sums[2], sums[3]};
        crc = ~three_streams(~0u, (const uint8_t *)rest, sizeof rest);
        for (size_t n = 0; n < 4; n++) crc = skip_stream(crc) ^ streams[n];
        crc = ~crc;
    }
    return three_streams(crc, data, size);
}

// The copy, the search and the CRC all work from registers, so this is nearly as fast as `memcpy`.
WITH_BOTH static bool folded_copy(uint8_t *copy, const uint8_t *data, size_t size, struct nonfinite pattern,
                                  uint32_t *crc) {
    if (size < 512) return copy_then_check(copy, data, size, pattern, crc);
    __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)past_128_bytes));
    __m256i sums[4] = {0}, first = _mm256_setr_epi32((int)~*crc, 0, 0, 0, 0, 0, 0, 0);
    uint64_t __attribute__((vector_size(32))) words, found = {0};
    size_t at = 0;
    for (; at + sizeof sums <= size; at += sizeof sums) {
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++) {
            if (i % 2) __builtin_prefetch((const void *)((uintptr_t)data + at + STREAM + i / 2 * LINE));
            memcpy(&words, data + at + i * sizeof words, sizeof words);
            __asm__("" : "+x"(words));  // or the compiler may read the original again
            memcpy(copy + at + i * sizeof words, &words, sizeof words);
            found |= MATCHES(pattern, words);
            sums[i] = fold_half(sums[i], factors, (__m256i)words);
        }
        if (!at) sums[0] ^= first;
    }
    __m256i rest[] = {sums[0], sums[1], sums[2], sums[3]};
    *crc = three_streams(~0u, (const uint8_t *)rest, sizeof rest);
    return copy_then_check(copy + at, data + at, size - at, pattern, crc) ||
           (found[0] | found[1] | found[2] | found[3]) & pattern.highest;
}

// One factor for each half of a 128-bit lane. A product of reflected values gains a factor of x.
static void prepare_factors(uint64_t factors[2], unsigned bytes) {
    factors[0] = times_x_to(ONE, 8 * bytes + 32 - 1);
    factors[1] = times_x_to(ONE, 8 * bytes - 32 - 1);
}
#endif

static struct crc32c_variant variants[5];

static void choose(void) {
    struct crc32c_variant *next = variants;
#ifdef WITH_FOLDING
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
        prepare_factors(past_256_bytes, 256);
        prepare_factors(past_128_bytes, 128);
        if (__builtin_cpu_supports("avx512f")) *next++ = (struct crc32c_variant){"vpclmulqdq", folding, folded_copy};
        *next++ = (struct crc32c_variant){"vpclmulqdq and sse4.2", half_folded, folded_copy};
    }
#endif
#ifdef INSTRUCTION
    if (has_instruction()) {
        prepare_streams();
        *next++ = (struct crc32c_variant){INSTRUCTION, three_streams, three_copied};
    }
#endif
    prepare_portable();
    *next = (struct crc32c_variant){"portable", portable, copy_then_check};
}

const struct crc32c_variant *crc32c_variants(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return variants;
}

uint32_t crc32c(uint32_t crc, const uint8_t *data, size_t size) {
    return crc32c_variants()->run(crc, data, size);
}

bool copy_and_check(uint8_t *copy, const uint8_t *data, size_t size, struct nonfinite pattern, uint32_t *crc) {
    return crc32c_variants()->copy(copy, data, size, pattern, crc);
}
