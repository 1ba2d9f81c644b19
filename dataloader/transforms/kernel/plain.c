/* For any CPU. It also defines what the vector instructions must give. */
#define PLAIN
#define RENDER render_plain
#include "render.h"
