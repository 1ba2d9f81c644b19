/* With the vectors that every CPU of the architecture has: SSE2 on x86-64, and NEON on arm64. */
#define RENDER render_baseline
#include "render.h"
