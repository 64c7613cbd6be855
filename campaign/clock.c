/* Preloaded, it shifts one node's wall clock by the seconds in the file $CAMPAIGN_CLOCK. Other clocks stay true.
   A job's processes find that file in their own node's folder, under $CAMPAIGN_NODES. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *offset;

__attribute__((constructor)) static void attach(void) {
    const char *path = getenv("CAMPAIGN_CLOCK"), *nodes = getenv("CAMPAIGN_NODES"), *node = getenv("SLURMD_NODENAME");
    char own[PATH_MAX];
    if (nodes && node && snprintf(own, sizeof own, "%s/%s/clock", nodes, node) > 0) path = own;
    /* Only Python: Slurm's clients hand wall-clock deadlines to the kernel, whose clock has not moved. */
    if (!path || !strstr(program_invocation_short_name, "python")) return;
    int file = open(path, O_RDONLY);
    void *map = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
    if (map == MAP_FAILED) abort();
    offset = map;
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int status = real(clock, now);
    if (!status && offset && clock == CLOCK_REALTIME) now->tv_sec += *offset;
    return status;
}
