#include "tools/progress.h"

#include "runtime/transport/transport.h"
#include "support/arena.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const double QUIET_SECONDS = 0.25, FRAME_SECONDS = 0.1;
static const char FULL[] = "########################################";
enum { TEXT_COLUMNS = 32 };

typedef struct bar {
    double started, next_frame;
    int width, columns_drawn;
} bar;

static void draw(void *data, double fraction) {
    bar *self = data;
    double now = osh_read_clock();
    if (now < self->next_frame || fraction <= 0)
        return;
    self->next_frame = now + FRAME_SECONDS;
    int columns = fprintf(stderr, "\rwriting [%-*.*s] %3.0f%% %4.0f s left", self->width, (int)(fraction * self->width),
                          FULL, 100 * fraction, (now - self->started) * (1 - fraction) / fraction);
    self->columns_drawn = OSH_MAX(self->columns_drawn, columns - 1);
}

osh_status osh_write_with_progress(osh_job *job, const char *folder) {
    struct winsize window;
    bar self = {osh_read_clock(), osh_read_clock() + QUIET_SECONDS, sizeof FULL - 1};
    if (!ioctl(STDERR_FILENO, TIOCGWINSZ, &window)) { // only a terminal answers
        if (window.ws_col)
            self.width = OSH_MIN(self.width, OSH_MAX(window.ws_col - TEXT_COLUMNS, 0));
        osh_job_on_progress(job, draw, &self);
    }
    osh_status status = osh_job_write(job, folder);
    osh_job_on_progress(job, NULL, NULL);
    if (self.columns_drawn)
        fprintf(stderr, "\r%*s\r", self.columns_drawn, "");
    return status;
}
