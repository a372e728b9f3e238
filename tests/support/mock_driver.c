// Stands in for libcuda.so.1 under JAX's CUDA plugin. It accepts cubins and writes down launches,
// and executes nothing. mock_driver.py builds it and calls the `mock_` functions.

#define _GNU_SOURCE
#include <elf.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The parts of cuda.h that are used here.
enum { SUCCESS = 0, BAD_VALUE = 1, BAD_IMAGE = 200, NO_CONTEXT = 201 };
enum { SM_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_OPT_IN = 97 };
enum { MAX_DYNAMIC_SHARED = 8 };
enum { CLUSTER_SHAPE = 4, DEPENDENT_LAUNCH = 6 };

struct attribute {
  int id;
  _Alignas(8) unsigned value[16];
};

struct config {
  unsigned grid[3], block[3], shared_bytes;
  uintptr_t stream;
  struct attribute *attributes;
  unsigned num_attributes;
};

// A Mosaic module holds a single kernel, so this is the handle of either.
enum { MAX_PARAMETERS = 512 };
struct kernel {
  char *name;
  size_t cubin_bytes;
  unsigned registers, barriers, stack_bytes, shared_limit;
  unsigned num_parameters, parameter_bytes[MAX_PARAMETERS];
};

int mock_capability = 90, mock_launch_result = SUCCESS;
_Atomic int mock_modules_loaded;

// The journal: lines of JSON, in memory. A descriptor waits for its thread's next launch.

static pthread_mutex_t journal_lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *journal;
static char *journal_text;
static size_t journal_size;

static void begin_entry(void) {
  pthread_mutex_lock(&journal_lock);
  if (!journal) journal = open_memstream(&journal_text, &journal_size);
  fprintf(journal, "{\"thread\":%lu", pthread_self());
}

static void end_entry(void) {
  fputs("}\n", journal);
  pthread_mutex_unlock(&journal_lock);
}

static void put_number(const char *key, uint64_t value) {
  fprintf(journal, ",\"%s\":%" PRIu64, key, value);
}

#define PUT_LIST(key, values, count)                                       \
  do {                                                                     \
    fprintf(journal, ",\"%s\":[", key);                                    \
    for (unsigned i = 0; i < (count); i++)                                 \
      fprintf(journal, "%s%" PRIu64, i ? "," : "", (uint64_t)(values)[i]); \
    fputc(']', journal);                                                   \
  } while (0)

// Empties the journal. The text lasts until the next call.
const char *mock_take(void) {
  static char *taken;
  pthread_mutex_lock(&journal_lock);
  free(taken);
  if (journal) fclose(journal);
  taken = journal_text;
  journal = NULL;
  journal_text = NULL;
  pthread_mutex_unlock(&journal_lock);
  return taken ? taken : "";
}

// Errors

int cuGetErrorName(int result, const char **name) {
  switch (result) {
    case SUCCESS: *name = "CUDA_SUCCESS"; break;
    case BAD_VALUE: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case 2: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case BAD_IMAGE: *name = "CUDA_ERROR_INVALID_IMAGE"; break;
    case NO_CONTEXT: *name = "CUDA_ERROR_INVALID_CONTEXT"; break;
    case 700: *name = "CUDA_ERROR_ILLEGAL_ADDRESS"; break;
    case 701: *name = "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"; break;
    case 719: *name = "CUDA_ERROR_LAUNCH_FAILED"; break;
    default: *name = NULL;
  }
  return *name ? SUCCESS : BAD_VALUE;
}

int cuGetErrorString(int result, const char **text) { return cuGetErrorName(result, text); }

// Devices and contexts. A context is its device's ordinal plus one.

static _Thread_local intptr_t current_context;

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) {
  *context = device + 1;
  return SUCCESS;
}

int cuCtxSetCurrent(intptr_t context) {
  current_context = context;
  return SUCCESS;
}

int cuCtxGetCurrent(intptr_t *context) {
  *context = current_context;
  return SUCCESS;
}

int cuCtxGetDevice(int *device) {
  *device = current_context - 1;
  return current_context ? SUCCESS : NO_CONTEXT;
}

// The most shared memory that a block may ask for.
static int shared_capacity(void) {
  if (mock_capability == 80) return 163 * 1024;
  return (mock_capability >= 90 && mock_capability < 120 ? 227 : 99) * 1024;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case SM_COUNT: *value = 132; break;
    case CAPABILITY_MAJOR: *value = mock_capability / 10; break;
    case CAPABILITY_MINOR: *value = mock_capability % 10; break;
    case SHARED_OPT_IN: *value = shared_capacity(); break;
    default: return BAD_VALUE;
  }
  return SUCCESS;
}

// Modules

// An entry of a .nv.info section. Only those of format SIZED have a payload.
enum { SIZED = 4 };
enum { INFO_FRAME = 0x11, INFO_PARAMETER = 0x17, INFO_REGISTERS = 0x2f, INFO_BARRIERS = 0x4c };
struct info {
  uint8_t format, kind;
  uint16_t payload_bytes;
  uint32_t payload[];
};

static void scan_info(struct kernel *kernel, const char *section, size_t size) {
  for (size_t at = 0; at < size; at += sizeof(struct info)) {
    const struct info *info = (const void *)(section + at);
    if (info->kind == INFO_BARRIERS) kernel->barriers = info->payload_bytes;  // A value, in its place.
    if (info->format != SIZED) continue;
    at += info->payload_bytes;
    if (info->kind == INFO_REGISTERS) kernel->registers = info->payload[1];
    if (info->kind == INFO_FRAME) kernel->stack_bytes += info->payload[1];
    if (info->kind == INFO_PARAMETER) {
      uint16_t ordinal = info->payload[1];
      if (ordinal >= MAX_PARAMETERS) abort();
      kernel->parameter_bytes[ordinal] = info->payload[2] >> 18;
      kernel->num_parameters++;
    }
  }
}

int cuModuleLoadData(struct kernel **module, const char *image) {
  if (!current_context) return NO_CONTEXT;
  if (strncmp(image, ELFMAG, SELFMAG) != 0) return BAD_IMAGE;
  const Elf64_Ehdr *header = (const void *)image;
  const Elf64_Shdr *table = (const void *)(image + header->e_shoff);
  struct kernel *kernel = calloc(1, sizeof *kernel);
  kernel->shared_limit = 48 * 1024;
  kernel->cubin_bytes = header->e_phoff > header->e_shoff
                            ? header->e_phoff + header->e_phnum * sizeof(Elf64_Phdr)
                            : header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
  for (int i = 0; i < header->e_shnum; i++) {
    const char *name = image + table[header->e_shstrndx].sh_offset + table[i].sh_name;
    if (strstr(name, ".nv.info") == name)
      scan_info(kernel, image + table[i].sh_offset, table[i].sh_size);
  }
  mock_modules_loaded++;
  *module = kernel;
  return SUCCESS;
}

int cuModuleGetFunction(struct kernel **function, struct kernel *module, const char *name) {
  module->name = strdup(name);
  *function = module;
  return SUCCESS;
}

int cuFuncSetAttribute(struct kernel *kernel, int attribute, int value) {
  if (attribute != MAX_DYNAMIC_SHARED) return SUCCESS;
  if (value > shared_capacity()) return BAD_VALUE;
  kernel->shared_limit = value;
  return SUCCESS;
}

// Launches

// The descriptor holds the address and zeros, so that it can be found among the parameters.
int cuTensorMapEncodeTiled(uint64_t descriptor[16], int dtype, unsigned rank, uint64_t address,
                           const uint64_t *sizes, const uint64_t *strides, const uint32_t *box) {
  if (address % 16 != 0) return BAD_VALUE;
  memset(descriptor, 0, 16 * sizeof *descriptor);
  descriptor[0] = address;
  begin_entry();
  put_number("address", address);
  PUT_LIST("sizes", sizes, rank);
  PUT_LIST("strides", strides, rank - 1);
  PUT_LIST("box", box, rank);
  end_entry();
  return SUCCESS;
}

static int launch_result(const struct config *config, const struct kernel *kernel) {
  if (!current_context) return NO_CONTEXT;
  if (config->shared_bytes > kernel->shared_limit) return BAD_VALUE;
  for (int axis = 0; axis < 3; axis++) {
    unsigned most = axis == 0 ? INT32_MAX : UINT16_MAX;
    if (config->grid[axis] == 0 || config->grid[axis] > most) return BAD_VALUE;
  }
  return mock_launch_result;
}

int cuLaunchKernelEx(const struct config *config, const struct kernel *kernel,
                     const uint8_t **parameters, void **extra) {
  int result = launch_result(config, kernel);
  unsigned cluster[3] = {1, 1, 1}, dependent = 0;
  for (unsigned i = 0; i < config->num_attributes; i++) {
    const struct attribute *attribute = &config->attributes[i];
    if (attribute->id == CLUSTER_SHAPE) memcpy(cluster, attribute->value, sizeof cluster);
    if (attribute->id == DEPENDENT_LAUNCH) dependent = attribute->value[0];
  }
  begin_entry();
  fprintf(journal, ",\"kernel\":\"%s\"", kernel->name);
  put_number("result", result);
  PUT_LIST("grid", config->grid, 3);
  PUT_LIST("block", config->block, 3);
  PUT_LIST("cluster", cluster, 3);
  put_number("shared_bytes", config->shared_bytes);
  put_number("dependent", dependent);
  put_number("stream", config->stream);
  put_number("device", current_context - 1);
  put_number("cubin_bytes", kernel->cubin_bytes);
  put_number("registers", kernel->registers);
  put_number("barriers", kernel->barriers);
  put_number("stack_bytes", kernel->stack_bytes);
  fputs(",\"parameters\":[", journal);
  for (unsigned i = 0; i < kernel->num_parameters; i++) {
    fputs(i ? ",\"" : "\"", journal);
    for (unsigned j = 0; j < kernel->parameter_bytes[i]; j++)
      fprintf(journal, "%02x", parameters[i][j]);
    fputc('"', journal);
  }
  fputc(']', journal);
  end_entry();
  return result;
}
