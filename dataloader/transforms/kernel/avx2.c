/* For the x86-64 CPUs that have AVX2 and BMI2. Only this file is compiled for them. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,bmi,bmi2"))), apply_to = function)
#else
#pragma GCC target("avx2,bmi,bmi2")
#endif

#define AVX2
#define RENDER render_avx2
#include "render.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
