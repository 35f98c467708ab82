// Compiles a plain C function again for the newer instructions of x86-64, and picks what the CPU has.
#pragma once

#define INLINE static inline __attribute__((always_inline))

// Defines `name_widest`, which calls the INLINE function `name` with the arguments that follow its parameters.
#ifdef __x86_64__
#define WIDEST(result, name, parameters, ...)                                                                     \
    __attribute__((target("avx512bw,bmi2"))) static result name##_avx512 parameters { return name(__VA_ARGS__); } \
    __attribute__((target("avx2,bmi2"))) static result name##_avx2 parameters { return name(__VA_ARGS__); }       \
    static result name##_widest parameters {                                                                      \
        if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return name(__VA_ARGS__);         \
        return __builtin_cpu_supports("avx512bw") ? name##_avx512(__VA_ARGS__) : name##_avx2(__VA_ARGS__);        \
    }
#else
#define WIDEST(result, name, parameters, ...) \
    static result name##_widest parameters { return name(__VA_ARGS__); }
#endif
