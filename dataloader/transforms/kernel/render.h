/* A batch of jobs. The file that includes this one defines RENDER, the function's name. */
#pragma once

#include "decoder.h"
#include "resize.h"

/* A job that has been started. */
typedef struct {
    Job *job;
    Filter down, across;
    Box box; /* of the source, as it is stored */
} Plan;

typedef struct {
    Plan plans[DECODERS]; /* of each decoder */
    Buffer rgb, transposed, resizing[2];
} Workspace;

static bool make_plan(Plan *plan, Job *job, int height, int width) {
    Filter *down = &plan->down, *across = &plan->across;
    if (!axis_fits(&job->down, job->out.height, job->transposed ? width : height) ||
        !axis_fits(&job->across, job->out.width, job->transposed ? height : width) ||
        !make_filter(down, &job->down, job->out.height, job->interpolation) ||
        !make_filter(across, &job->across, job->out.width, job->interpolation))
        return false;
    const Filter *y = job->transposed ? across : down, *x = job->transposed ? down : across;
    plan->box = (Box){y->low, x->low, y->high - y->low, x->high - x->low};
    plan->job = job;
    return true;
}

static void render_pixels(Workspace *work, Job *job) {
    Plan *plan = &work->plans[0];
    Pixels part = job->pixels;
    if (job->transposed || part.channels != job->out.channels) return;
    if (!make_plan(plan, job, part.height, part.width)) return;
    part.data +=
        plan->box.top * part.row_stride + plan->box.left * (part.planar ? 1 : part.channels);
    part.height = plan->box.height;
    part.width = plan->box.width;
    job->done = resize(job->out, part, &plan->down, &plan->across, work->resizing);
}

static bool start_jpeg(Decoder *d, Plan *plan, Job *job) {
    return job->out.channels == 3 && read_header(&d->jpeg, job->file, job->file_size) &&
           make_plan(plan, job, d->jpeg.height, d->jpeg.width) && start_decoder(d, plan->box) &&
           start_span(d);
}

static void finish_jpeg(Workspace *work, const Decoder *d, const Plan *plan) {
    Job *job = plan->job;
    Pixels rgb = to_rgb(&d->jpeg, &d->planes, plan->box, &work->rgb);
    if (rgb.data && job->transposed) rgb = padded(rgb, true, &work->transposed);
    job->done = rgb.data && resize(job->out, rgb, &plan->down, &plan->across, work->resizing);
}

static void swap(void *a, void *b, size_t size) {
    for (uint8_t *x = a, *y = b, held; size--; x++, y++) held = *x, *x = *y, *y = held;
}

static int by_size(const void *a, const void *b) {
    size_t first = (*(Job *const *)a)->file_size, second = (*(Job *const *)b)->file_size;
    return (first > second) - (first < second);
}

/* Gives a decoder the next of the `*left` jobs that it can take. False if there is none. */
static bool start_next(Decoder *d, Plan *plan, Job **jobs, size_t *left) {
    while (*left)
        if (start_jpeg(d, plan, jobs[--*left])) return true;
    return false;
}

static void render_jpegs(Workspace *work, Job **jobs, size_t left) {
    Decoders *decoders = new_decoders();
    if (!decoders) return;
    /* The large ones go first, since the very last is decoded alone, at half the speed. */
    qsort(jobs, left, sizeof *jobs, by_size);
    int busy = 0; /* so many decoders, from the first on */
    while (busy < DECODERS && start_next(&decoders->each[busy], &work->plans[busy], jobs, &left))
        busy++;
    while (busy) {
        Decoder *d = read_symbols(decoders, busy);
        Plan *plan = &work->plans[d - decoders->each];
        if (finish_span(d)) {
            if (start_span(d)) continue;
            finish_jpeg(work, d, plan);
        }
        if (!start_next(d, plan, jobs, &left)) {
            busy--;
            swap(d, &decoders->each[busy], sizeof *d);
            swap(plan, &work->plans[busy], sizeof *plan);
        }
    }
    free_decoders(decoders);
}

void RENDER(Job *jobs, size_t count) {
    Workspace work = {0};
    Job **jpegs = malloc(count * sizeof *jpegs);
    size_t jpeg_count = 0;
    for (Job *job = jobs; jpegs && job < jobs + count; job++) {
        if (job->file) jpegs[jpeg_count++] = job;
        else render_pixels(&work, job);
    }
    if (jpeg_count) render_jpegs(&work, jpegs, jpeg_count);

    free(jpegs);
    for (Plan *plan = work.plans; plan < work.plans + DECODERS; plan++) {
        free(plan->down.memory.data);
        free(plan->across.memory.data);
    }
    free(work.rgb.data);
    free(work.transposed.data);
    free(work.resizing[0].data);
    free(work.resizing[1].data);
}
