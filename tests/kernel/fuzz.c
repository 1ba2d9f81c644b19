/* A libFuzzer target for the image kernel. `make fuzz` builds and runs it.
 *
 * An input is a JPEG, whose last 16 bytes are also taken as a box, a size and a layout. Whatever
 * the kernel accepts, libjpeg-turbo must decode too; and every instruction set must give what the
 * plain one makes of libjpeg-turbo's pixels. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include "jpeg.h"

enum { MAX_PIXELS = 1 << 18, JOBS = 5 }; /* more jobs than decoders */

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s\n", #condition), abort()))

static jmp_buf failed;
static void fail(j_common_ptr info) { (void)info, longjmp(failed, 1); }
static void ignore(j_common_ptr info, int level) { (void)info, (void)level; }

static bool by_libjpeg(Pixels out, const uint8_t *file, size_t size) {
    static struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    info.err = jpeg_std_error(&errors);
    errors.error_exit = fail;
    errors.emit_message = ignore;
    jpeg_create_decompress(&info);
    if (setjmp(failed)) return jpeg_destroy_decompress(&info), false;
    jpeg_mem_src(&info, file, size);
    jpeg_read_header(&info, TRUE);
    info.out_color_space = JCS_RGB;
    jpeg_start_decompress(&info);
    REQUIRE((int)info.output_height == out.height && (int)info.output_width == out.width);
    for (int y = 0; y < out.height; y++)
        jpeg_read_scanlines(&info, &(uint8_t *){out.data + y * out.row_stride}, 1);
    jpeg_finish_decompress(&info);
    jpeg_destroy_decompress(&info);
    return true;
}

static Pixels new_pixels(int height, int width, bool planar) {
    uint8_t *data = malloc((size_t)3 * height * width);
    return (Pixels){data, height, width, 3, planar ? width : 3 * width, height * width, planar};
}

static Pixels transposition(Pixels from) {
    Pixels to = new_pixels(from.width, from.height, false);
    for (int y = 0; y < to.height; y++)
        for (int x = 0; x < to.width; x++)
            memcpy(to.data + y * to.row_stride + 3 * x, from.data + x * from.row_stride + 3 * y, 3);
    return to;
}

static int below(uint64_t *state, int limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

/* Some of `extent` pixels, perhaps resized, and some of those. `count` is set to their number. */
static Axis any_axis(uint64_t *state, int extent, int *count) {
    int length = below(state, 3) ? 1 + below(state, extent) : extent;
    int size = below(state, 2) ? 1 + below(state, 70) : length;
    *count = below(state, 2) ? 1 + below(state, size) : size;
    Axis axis = {below(state, extent - length + 1), 1, length, size,
                 below(state, size - *count + 1),   1};
    if (below(state, 2)) axis.start += length - 1, axis.step = -1;
    if (below(state, 2)) axis.first += *count - 1, axis.direction = -1;
    return axis;
}

static Render *any_render(uint64_t *state) {
#ifdef __x86_64__
    if (below(state, 2) && __builtin_cpu_supports("avx2")) return render_avx2;
#endif
    return below(state, 4) ? render_baseline : render_plain;
}

int LLVMFuzzerTestOneInput(const uint8_t *file, size_t size) {
    Jpeg jpeg;
    if (!read_header(&jpeg, file, size) || (size_t)jpeg.height * jpeg.width > MAX_PIXELS) return 0;
    uint64_t state = size;
    for (size_t at = size - 16; at < size; at++) state = state * 257 + file[at];

    Job jobs[JOBS];
    int count = 1 + below(&state, JOBS), height, width;
    for (Job *job = jobs; job < jobs + count; job++) {
        *job = (Job){.file = file, .file_size = size, .transposed = !below(&state, 4)};
        job->down = any_axis(&state, job->transposed ? jpeg.width : jpeg.height, &height);
        job->across = any_axis(&state, job->transposed ? jpeg.height : jpeg.width, &width);
        job->interpolation = below(&state, 3);
        job->out = new_pixels(height, width, below(&state, 2));
    }
    any_render (&state)(jobs, count);

    Pixels pixels = new_pixels(jpeg.height, jpeg.width, false);
    bool decoded = false;
    for (Job *job = jobs; job < jobs + count; job++) {
        if (job->done) {
            REQUIRE(decoded = decoded || by_libjpeg(pixels, file, size));
            Job again = *job;
            again.file = NULL;
            again.transposed = again.done = false;
            again.pixels = job->transposed ? transposition(pixels) : pixels;
            again.out = new_pixels(job->out.height, job->out.width, job->out.planar);
            (below(&state, 2) ? render_plain : any_render(&state))(&again, 1);
            REQUIRE(again.done);
            REQUIRE(!memcmp(again.out.data, job->out.data,
                            (size_t)3 * again.out.height * again.out.width));
            if (job->transposed) free(again.pixels.data);
            free(again.out.data);
        }
        free(job->out.data);
    }
    free(pixels.data);
    return 0;
}
