/* A stand-in for libnvidia-ml.so.1, with the calls that an inventory makes.
 *
 * It shows the GPUs of the tree named by NUMAFIT_LAB_NVML_ROOT, in the order of their PCI addresses as
 * the real library does. Control files under run/nvml in that tree are read at each call; see nvml.py.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
    NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15,
    VERSION_MISMATCH = 18,
};
enum { MAX_GPUS = 64, TEXT = 96 };

typedef struct {
    char address[TEXT], uuid[TEXT], model[TEXT];
    unsigned minor, domain, bus, slot, function, pci_id;
    unsigned long long memory;
} Gpu;

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, pci_id, subsystem_id;
    char bus_id[32];
} PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;

static Gpu gpus[MAX_GPUS];
static unsigned gpu_count;
static _Atomic int users;

static const char *root(void) {
    const char *value = getenv("NUMAFIT_LAB_NVML_ROOT");
    return value ? value : "/nonexistent";
}

/* Copies what follows `key` on the first line that starts with it. Returns whether the file exists. */
static int read_value(char out[TEXT], const char *key, const char *path_format, ...) {
    char relative[512], path[PATH_MAX], line[256];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(relative, sizeof relative, path_format, arguments);
    va_end(arguments);
    snprintf(path, sizeof path, "%s/%s", root(), relative);
    out[0] = 0;
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0) {
            sscanf(line + strlen(key), " %95[^\n]", out);
            break;
        }
    fclose(file);
    return 1;
}

static void hang_if_asked(const char *function) {
    char prefix[TEXT];
    while (read_value(prefix, "", "run/nvml/hang") && strncmp(function, prefix, strlen(prefix)) == 0)
        usleep(10000);
}

static int is_lost(const Gpu *gpu) {
    char unused[TEXT];
    return read_value(unused, "", "run/nvml/%s/lost", gpu->address);
}

#define ENTER() \
    hang_if_asked(__func__); \
    if (users == 0) return UNINITIALIZED

#define ENTER_WITH(gpu) \
    ENTER(); \
    if (gpu < gpus || gpu >= gpus + gpu_count) return INVALID_ARGUMENT; \
    if (is_lost(gpu)) return GPU_IS_LOST

static int give_text(const char *text, char *out, unsigned size) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, text);
    return SUCCESS;
}

static int give_handle(Gpu *gpu, Gpu **out) {
    if (is_lost(gpu)) return GPU_IS_LOST;
    *out = gpu;
    return SUCCESS;
}

static void load_gpu(Gpu *gpu, const char *address) {
    const char *information = "proc/driver/nvidia/gpus/%s/information";
    char text[TEXT];
    snprintf(gpu->address, TEXT, "%.95s", address);
    sscanf(address, "%x:%x:%x.%x", &gpu->domain, &gpu->bus, &gpu->slot, &gpu->function);
    read_value(gpu->model, "Model:", information, address);
    read_value(gpu->uuid, "GPU UUID:", information, address);
    read_value(text, "Device Minor:", information, address);
    gpu->minor = strtoul(text, NULL, 10);
    read_value(text, "", "sys/bus/pci/devices/%s/device", address);
    gpu->pci_id = strtoul(text, NULL, 16) << 16 | 0x10de;
    read_value(text, "", "run/nvml/%s/memory_bytes", address);
    gpu->memory = strtoull(text, NULL, 10);
}

static int load_gpus(void) {
    char path[PATH_MAX];
    struct dirent **names;
    snprintf(path, sizeof path, "%s/proc/driver/nvidia/gpus", root());
    int count = scandir(path, &names, NULL, alphasort);
    if (count < 0) return DRIVER_NOT_LOADED;
    gpu_count = 0;
    for (int i = 0; i < count; i++) {
        if (names[i]->d_name[0] != '.' && gpu_count < MAX_GPUS) load_gpu(&gpus[gpu_count++], names[i]->d_name);
        free(names[i]);
    }
    free(names);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    char code[TEXT];
    (void)flags;
    hang_if_asked(__func__);
    if (read_value(code, "", "run/nvml/init_error")) return atoi(code);
    int result = users == 0 ? load_gpus() : SUCCESS;
    if (result == SUCCESS) users++;
    return result;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    ENTER();
    users--;
    return SUCCESS;
}

const char *nvmlErrorString(int code) {
    switch (code) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NO_PERMISSION: return "Insufficient Permissions";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case TIMEOUT: return "Timeout";
    case GPU_IS_LOST: return "GPU is lost";
    case VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    char version[TEXT];
    ENTER();
    read_value(version, "", "sys/module/nvidia/version");
    return give_text(version, out, size);
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    ENTER();
    *out = gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    ENTER();
    return index < gpu_count ? give_handle(&gpus[index], out) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, Gpu **out) {
    unsigned domain, bus, slot;
    ENTER();
    if (sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) != 3) return INVALID_ARGUMENT;
    for (Gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (gpu->domain == domain && gpu->bus == bus && gpu->slot == slot) return give_handle(gpu, out);
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **out) {
    ENTER();
    for (Gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (strcmp(gpu->uuid, uuid) == 0) return give_handle(gpu, out);
    return NOT_FOUND;
}

int nvmlDeviceGetIndex(Gpu *gpu, unsigned *out) {
    ENTER_WITH(gpu);
    *out = gpu - gpus;
    return SUCCESS;
}

int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) {
    ENTER_WITH(gpu);
    return give_text(gpu->uuid, out, size);
}

int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) {
    ENTER_WITH(gpu);
    return give_text(gpu->model, out, size);
}

int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *out) {
    ENTER_WITH(gpu);
    *out = gpu->minor;
    return SUCCESS;
}

/* Unlike sysfs, NVML writes addresses in upper case, and the domain with eight digits. */
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, PciInfo *out) {
    ENTER_WITH(gpu);
    *out = (PciInfo){.domain = gpu->domain, .bus = gpu->bus, .device = gpu->slot, .pci_id = gpu->pci_id};
    snprintf(out->legacy_bus_id, sizeof out->legacy_bus_id, "%04X:%02X:%02X.%X", gpu->domain, gpu->bus,
             gpu->slot, gpu->function);
    snprintf(out->bus_id, sizeof out->bus_id, "%08X:%02X:%02X.%X", gpu->domain, gpu->bus, gpu->slot,
             gpu->function);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *out) {
    ENTER_WITH(gpu);
    *out = (Memory){.total = gpu->memory, .free = gpu->memory};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, MemoryV2 *out) {
    ENTER_WITH(gpu);
    *out = (MemoryV2){.version = out->version, .total = gpu->memory, .free = gpu->memory};
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    char unused[TEXT];
    ENTER_WITH(gpu);
    *current = *pending = read_value(unused, "", "run/nvml/%s/mig", gpu->address);
    return SUCCESS;
}
