/* Lets the compiler vectorize a plain loop for AVX-512, which multiplies 64-bit lanes. It is for
 * integer work, whose results cannot differ from those of the loop that any CPU runs. */
#pragma once

#define LOOP_BODY static inline __attribute__((always_inline))

#ifdef __x86_64__
#define WIDE_TARGET __attribute__((target("avx512f,avx512dq,avx512vl,bmi,bmi2")))
#define CPU_IS_WIDE() (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
#else
#define WIDE_TARGET
#define CPU_IS_WIDE() 0
#endif
