/* A stand-in for libnvidia-ml.so.1. It has no GPU: it answers from files beside the library, which standin.py writes.
 *
 *   steering   lines of "KEY VALUE", read again whenever the file is replaced. "3.width" is about the GPU with index 3,
 *              and "3/0.name" about its first MIG device. With no such line, a call is "not supported".
 *   events     lines of "INDEX TYPE DATA", appended as they happen
 *   attached   each client holds a shared lock on it, and adds one byte when it starts
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { OK, UNINITIALIZED, INVALID, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, LOST = 15, WRONG_VERSION = 25 };
enum { MAX_GPUS = 32, MAX_SLICES = 7, MAX_LINES = 2048, LONGEST = 128 };

typedef struct { char name[16]; int index; } Device;
typedef struct { FILE *file; int changes; u64 wanted[MAX_GPUS]; } EventSet;
typedef struct { char key[64], value[LONGEST]; } Line;

static Device devices[MAX_GPUS][1 + MAX_SLICES];
static Line lines[MAX_LINES];
static int line_count, clients, gpu_count, attached;
static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER, whole_driver = PTHREAD_MUTEX_INITIALIZER;

/* Steering */

static const char *beside(const char *name) {
    static __thread char path[4096];
    Dl_info library;
    dladdr(lines, &library);
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(library.dli_fname, '/') - library.dli_fname),
             library.dli_fname, name);
    return path;
}

static int by_key(const void *a, const void *b) { return strcmp(a, b); }

static void refresh(void) {
    static FILE *file; /* stays open, so that we can tell when it has been replaced */
    struct stat status;
    pthread_mutex_lock(&reading);
    if (!file || fstat(fileno(file), &status) || !status.st_nlink) {
        if (file) fclose(file);
        file = fopen(beside("steering"), "re");
        for (line_count = 0; file && line_count < MAX_LINES; line_count++)
            if (fscanf(file, "%63s %127[^\n]", lines[line_count].key, lines[line_count].value) != 2) break;
        qsort(lines, line_count, sizeof *lines, by_key);
    }
    pthread_mutex_unlock(&reading);
}

static const char *text(Device *gpu, const char *name) {
    static __thread char value[LONGEST];
    char key[64] = "";
    if (gpu) strcat(strcat(key, gpu->name), ".");
    strcat(key, name);
    pthread_mutex_lock(&reading);
    Line *line = bsearch(key, lines, line_count, sizeof *lines, by_key);
    if (line) strcpy(value, line->value);
    pthread_mutex_unlock(&reading);
    return line ? value : NULL;
}

/* A value may be a list. Past its end, the argument is invalid. */
static int nth(Device *gpu, const char *name, unsigned n, u64 *number) {
    char *end, *rest = (char *)text(gpu, name);
    if (!rest) return UNSUPPORTED;
    do {
        u64 next = strtoull(rest, &end, 0);
        if (end == rest) return INVALID;
        if (!n) *number = next;
        rest = end;
    } while (n--);
    return OK;
}

static u64 item(Device *gpu, const char *name, unsigned n) {
    u64 number = 0;
    nth(gpu, name, n, &number);
    return number;
}

static int names(Device *gpu, const char *name, const char *function) {
    const char *value = text(gpu, name);
    return value && (!strcmp(value, "all") || strstr(function, value));
}

/* What every call begins with: "hang" and "crash" name part of a function, as "fails" does for "error". */
static int enter(Device *gpu, const char *function) {
    refresh();
    int locks = item(NULL, "one_lock", 0);
    if (locks) pthread_mutex_lock(&whole_driver);
    for (; names(gpu, "hang", function); refresh()) usleep(20000);
    if (locks) pthread_mutex_unlock(&whole_driver);
    if (names(gpu, "crash", function)) raise(SIGKILL);
    return !text(gpu, "fails") || names(gpu, "fails", function) ? item(gpu, "error", 0) : OK;
}

#define ENTER(gpu) do { int code = clients ? enter(gpu, __func__) : UNINITIALIZED; if (code) return code; } while (0)

static int small(Device *gpu, const char *name, unsigned n, unsigned *out) {
    u64 number;
    int code = nth(gpu, name, n, &number);
    if (!code) *out = number;
    return code;
}

static int string(Device *gpu, const char *name, char *out, unsigned size) {
    const char *value = text(gpu, name);
    if (!value) return UNSUPPORTED;
    if (strlen(value) >= size) return TOO_SMALL;
    strcpy(out, value);
    return OK;
}

#define SMALL(function, name) int function(Device *gpu, unsigned *out) { ENTER(gpu); return small(gpu, name, 0, out); }
#define LARGE(function, name) int function(Device *gpu, u64 *out) { ENTER(gpu); return nth(gpu, name, 0, out); }
#define PAIR(function, name) int function(Device *gpu, unsigned *first, unsigned *second) { \
    ENTER(gpu); return small(gpu, name, 0, first) ?: small(gpu, name, 1, second); }
#define CLOCK(function, name) int function(Device *gpu, unsigned type, unsigned *out) { \
    ENTER(gpu); return small(gpu, name, type, out); }
#define STRING(function, name) int function(Device *gpu, char *out, unsigned size) { \
    ENTER(gpu); return string(gpu, name, out, size); }
#define ALIAS(function, to) extern __typeof(to) function __attribute__((alias(#to)));
#define VERSION(size, n) ((unsigned)(size) | (n) << 24)

/* The driver */

int nvmlInit_v2(void) {
    int code = enter(NULL, __func__);
    if (code || clients++) return code;
    attached = open(beside("attached"), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (flock(attached, LOCK_SH) || write(attached, ".", 1) != 1) return 999;
    usleep(1000 * item(NULL, "attach_ms", 0));
    gpu_count = item(NULL, "count", 0); /* a GPU that comes later is not seen */
    for (int index = 0; index < MAX_GPUS; index++)
        for (int slice = 0; slice <= MAX_SLICES; slice++) {
            devices[index][slice].index = index;
            sprintf(devices[index][slice].name, slice ? "%d/%d" : "%d", index, slice - 1);
        }
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }

int nvmlShutdown(void) {
    if (!clients) return UNINITIALIZED;
    if (!--clients) close(attached);
    return OK;
}

const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(NULL); return string(NULL, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { ENTER(NULL); return small(NULL, "cuda", 0, out); }
ALIAS(nvmlSystemGetCudaDriverVersion_v2, nvmlSystemGetCudaDriverVersion)

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(NULL);
    unsigned now = item(NULL, "count", 0);
    *count = now < gpu_count ? now : gpu_count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    if (index >= gpu_count) return INVALID;
    ENTER(devices[index]);
    *out = devices[index];
    return OK;
}

/* Identity */

STRING(nvmlDeviceGetUUID, "uuid")
STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetSerial, "serial")
STRING(nvmlDeviceGetVbiosVersion, "vbios")
SMALL(nvmlDeviceGetModuleId, "module")
SMALL(nvmlDeviceGetMinorNumber, "minor")
PAIR(nvmlDeviceGetCudaComputeCapability, "capability")

typedef struct { char short_id[16]; unsigned domain, bus, device, model, subsystem; char id[32]; } Pci;

int nvmlDeviceGetPciInfo_v3(Device *gpu, Pci *pci) {
    ENTER(gpu);
    if (sscanf(text(gpu, "address") ?: "", "%x:%x:%x", &pci->domain, &pci->bus, &pci->device) != 3) return 999;
    snprintf(pci->short_id, sizeof pci->short_id, "%04X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    snprintf(pci->id, sizeof pci->id, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device *gpu, u64 total_free_used[3]) {
    ENTER(gpu);
    return nth(gpu, "memory", 0, total_free_used);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *gpu, unsigned *count, struct { unsigned pid; u64 rest[2]; } *out) {
    ENTER(gpu);
    unsigned room = *count;
    if ((*count = item(gpu, "processes", 0)) > room) return TOO_SMALL;
    for (unsigned n = 0; n < *count; n++) out[n].pid = item(gpu, "pids", n) ?: 1000 + n;
    return OK;
}
ALIAS(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3)

/* Memory, clocks and PCIe */

SMALL(nvmlDeviceGetRetiredPagesPendingStatus, "retire_pending")
SMALL(nvmlDeviceGetCurrPcieLinkWidth, "width")
SMALL(nvmlDeviceGetMaxPcieLinkWidth, "max_width")
SMALL(nvmlDeviceGetCurrPcieLinkGeneration, "generation")
SMALL(nvmlDeviceGetMaxPcieLinkGeneration, "max_generation")
SMALL(nvmlDeviceGetPerformanceState, "pstate")
SMALL(nvmlDeviceGetComputeMode, "compute_mode")
SMALL(nvmlDeviceGetPowerManagementLimit, "power_limit")
SMALL(nvmlDeviceGetPowerManagementDefaultLimit, "default_power_limit")
CLOCK(nvmlDeviceGetApplicationsClock, "clock")
CLOCK(nvmlDeviceGetDefaultApplicationsClock, "default_clock")
LARGE(nvmlDeviceGetCurrentClocksEventReasons, "clock_reasons")
LARGE(nvmlDeviceGetCurrentClocksThrottleReasons, "clock_reasons")
SMALL(nvmlDeviceGetPowerUsage, "power")

int nvmlDeviceGetClockInfo(Device *gpu, unsigned type, unsigned *out) {
    ENTER(gpu);
    return type == 1 ? small(gpu, "sm_clock", 0, out) : UNSUPPORTED;
}

int nvmlDeviceGetTemperature(Device *gpu, unsigned sensor, unsigned *out) {
    ENTER(gpu);
    return sensor ? INVALID : small(gpu, "temperature", 0, out);
}

int nvmlDeviceGetTemperatureV(Device *gpu, struct { unsigned version, sensor, degrees; } *out) {
    ENTER(gpu);
    if (out->version != VERSION(sizeof *out, 1)) return WRONG_VERSION;
    return out->sensor ? INVALID : small(gpu, "temperature", 0, &out->degrees);
}

int nvmlDeviceGetUtilizationRates(Device *gpu, struct { unsigned gpu, memory; } *out) {
    ENTER(gpu);
    return small(gpu, "utilization", 0, &out->gpu);
}

int nvmlDeviceGetTotalEccErrors(Device *gpu, int uncorrected, int lifetime, u64 *out) {
    ENTER(gpu);
    int code = nth(gpu, uncorrected ? "uncorrected" : "corrected", 0, out);
    if (!code && lifetime) *out += 7; /* every GPU has a past */
    return code;
}

int nvmlDeviceGetRemappedRows(Device *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    ENTER(gpu);
    if (item(gpu, "mig", 0)) return UNSUPPORTED;
    *corrected = *uncorrected = 1;
    return small(gpu, "remap_pending", 0, pending) ?: small(gpu, "remap_failed", 0, failed);
}

int nvmlDeviceGetRetiredPages(Device *gpu, unsigned cause, unsigned *count, u64 *addresses) {
    ENTER(gpu);
    unsigned room = *count;
    return small(gpu, "retired", cause, count) ?: *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetSramEccErrorStatus(Device *gpu, struct { unsigned version; u64 counts[11]; unsigned exceeded; } *out) {
    ENTER(gpu);
    return out->version != VERSION(sizeof *out, 1) ? WRONG_VERSION : small(gpu, "sram_exceeded", 0, &out->exceeded);
}

int nvmlDeviceGetRepairStatus(Device *gpu, struct { unsigned version, channel, tpc; } *out) {
    ENTER(gpu);
    return out->version != VERSION(sizeof *out, 1) ? WRONG_VERSION : small(gpu, "repair_pending", 0, &out->channel);
}

/* NVLink. "links" lists the state of each: 0 down, 1 active, 2 asleep. */

int nvmlDeviceGetNvLinkState(Device *gpu, unsigned link, unsigned *active) {
    ENTER(gpu);
    int code = small(gpu, "links", link, active);
    if (!code) *active = *active == 1;
    return code;
}

/* "peers" lists the PCI bus at the far end of each. */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *gpu, unsigned link, Pci *pci) {
    ENTER(gpu);
    int code = small(gpu, "peers", link, &pci->bus);
    if (!code) snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", pci->bus);
    return code;
}

int nvmlDeviceGetNvLinkErrorCounter(Device *gpu, unsigned link, unsigned counter, u64 *out) {
    ENTER(gpu);
    return counter > 2 ? UNSUPPORTED : nth(gpu, (const char *[]){"replays", "recoveries", "crc"}[counter], link, out);
}

typedef struct { unsigned char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { unsigned version; Fabric fabric; unsigned mask; unsigned char summary; } VersionedFabric;

static int fabric(Device *gpu, Fabric *out) {
    if (!text(gpu, "fabric_state")) return UNSUPPORTED;
    for (int n = 0; n < 16; n++) out->cluster[n] = item(gpu, "cluster", n);
    out->status = item(gpu, "fabric_status", 0);
    out->clique = item(gpu, "clique", 0);
    out->state = item(gpu, "fabric_state", 0);
    return OK;
}

int nvmlDeviceGetGpuFabricInfo(Device *gpu, Fabric *out) { ENTER(gpu); return fabric(gpu, out); }

int nvmlDeviceGetGpuFabricInfoV(Device *gpu, VersionedFabric *out) {
    ENTER(gpu);
    int third = out->version == VERSION(sizeof *out, 3) && item(NULL, "fabric_version", 0) >= 3;
    if (!third && out->version != VERSION(sizeof *out - 4, 2)) return WRONG_VERSION;
    out->mask = item(gpu, "fabric_mask", 0);
    if (third) out->summary = item(gpu, "fabric_summary", 0);
    return fabric(gpu, &out->fabric);
}

/* Fields. One that is not supported reads as zero, and the call still succeeds. */

typedef struct {
    unsigned id, scope;
    long long time, latency;
    int type, code;
    union { unsigned small; u64 large; } value;
} Field;

int nvmlDeviceGetFieldValues(Device *gpu, int count, Field *fields) {
    static const struct { unsigned id; const char *name; int large, n; } known[] = {
        {3, "corrected", 1}, {4, "uncorrected", 1}, {29, "retired"}, {30, "retired", 0, 1}, {31, "retire_pending"},
        {144, "remap_pending"}, {145, "remap_failed"}, {161, "replays", 1}, {162, "recoveries", 1}, {163, "crc", 1},
        {165, "links"}, {170, "cpu_links"}, {221, "symbol_errors", 1}, {230, "action"},
    };
    ENTER(gpu);
    for (Field *field = fields; field < fields + count; field++) {
        field->type = 1, field->code = UNSUPPORTED, field->value.large = 0;
        for (unsigned n = 0; n < sizeof known / sizeof *known; n++) {
            if (known[n].id != field->id) continue;
            field->type = known[n].large ? 3 : 1;
            field->code = nth(gpu, known[n].name, known[n].n + field->scope, &field->value.large);
            if (!known[n].large && !field->code) field->value.large |= 0xdeadULL << 32; /* not part of the value */
        }
    }
    return OK;
}

/* MIG */

SMALL(nvmlDeviceGetGpuInstanceId, "gpu_instance")
SMALL(nvmlDeviceGetComputeInstanceId, "compute_instance")

int nvmlDeviceGetMigMode(Device *gpu, unsigned *current, unsigned *pending) {
    ENTER(gpu);
    return small(gpu, "mig", 0, current) ?: small(gpu, "mig", 0, pending);
}

int nvmlDeviceGetMaxMigDeviceCount(Device *gpu, unsigned *count) {
    ENTER(gpu);
    *count = text(gpu, "mig") ? MAX_SLICES : 0;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *gpu, unsigned n, Device **out) {
    ENTER(gpu);
    if (n >= MAX_SLICES) return INVALID;
    return text(*out = gpu + 1 + n, "uuid") ? OK : NOT_FOUND;
}

int nvmlDeviceGetAttributes_v2(Device *slice, struct { unsigned counts[8]; u64 memory; } *out) {
    ENTER(slice);
    for (int n = 0; n < 8; n++) out->counts[n] = item(slice, "attributes", n);
    return nth(slice, "attributes", 8, &out->memory);
}

/* Events. Those from before the set was made, or of a type that isn't registered, are never delivered. */

LARGE(nvmlDeviceGetSupportedEventTypes, "event_types")

int nvmlEventSetCreate(EventSet **out) {
    ENTER(NULL);
    EventSet *set = *out = calloc(1, sizeof *set);
    set->changes = inotify_init1(IN_CLOEXEC);
    inotify_add_watch(set->changes, beside("events"), IN_MODIFY);
    return (set->file = fopen(beside("events"), "re")) ? fseek(set->file, 0, SEEK_END) : 999;
}

int nvmlDeviceRegisterEvents(Device *gpu, u64 types, EventSet *set) {
    ENTER(gpu);
    if (types & ~item(gpu, "event_types", 0)) return UNSUPPORTED;
    set->wanted[gpu->index] |= types;
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, struct { Device *gpu; u64 type, data; unsigned instances[2]; } *out,
                        unsigned timeout) {
    for (;;) {
        char changes[4096];
        unsigned index;
        for (clearerr(set->file); fscanf(set->file, "%u %llu %llu", &index, &out->type, &out->data) == 3;) {
            out->gpu = devices[index], out->instances[0] = out->instances[1] = 0xFFFFFFFF;
            if (set->wanted[index] & out->type) return OK;
        }
        refresh();
        for (index = 0; index < gpu_count; index++)
            if (item(devices[index], "error", 0) == LOST) return LOST;
        if (poll(&(struct pollfd){set->changes, POLLIN}, 1, timeout) < 1) return TIMEOUT;
        if (read(set->changes, changes, sizeof changes) < 0) return 999;
    }
}
ALIAS(nvmlEventSetWait, nvmlEventSetWait_v2)
