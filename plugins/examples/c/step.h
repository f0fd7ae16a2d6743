// The types of wit/step.wit as the component model's canonical ABI lays them out, and the allocator that it needs.
// `wit-bindgen c` generates the same for a toolchain that has a libc; this header needs none.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define LIST(type) struct { type *items; size_t count; }
#define RESULT(type) struct { bool failed; union { type ok; bytes reason; }; }
#define TEXT(literal) {literal, sizeof literal - 1}

typedef LIST(const char) bytes;
typedef LIST(const bytes) prefixes;
typedef enum { UP, DOWN } direction;
enum { REPLACE, DELETE, ADD };

typedef struct { bytes name, version, summary; } about;
typedef struct { prefixes checks, reads, writes; bool needs_values, reversible; } scope;
typedef struct { bytes key, value; } entry;
typedef struct { bytes key; bool has_value; bytes value; } new_key;
typedef struct { uint32_t entry; uint8_t action; union { bytes replace; new_key add; }; } change;
typedef LIST(change) changes;

typedef RESULT(scope) configured;
typedef RESULT(bytes) checked;
typedef RESULT(changes) transformed;

#define EXPORTED_AS(name) __attribute__((export_name(name)))
#define INTERFACE "etcd-migrate:plugin/migration@1.0.0#"

extern char __heap_base;
static size_t heap_used;

// Memory that lasts until the host has read the current call's result.
static void *allocate(size_t size) {
  size_t start = (size_t)&__heap_base + heap_used;
  heap_used += (size + 7) & ~(size_t)7;
  size_t pages = (start + size) / 65536 + 1, present = __builtin_wasm_memory_size(0);
  if (pages > present) __builtin_wasm_memory_grow(0, pages - present);
  return (void *)start;
}

// The host calls this to place a call's arguments. It never resizes UTF-8 strings or lists.
EXPORTED_AS("cabi_realloc") void *cabi_realloc(void *old, size_t old_size, size_t align, size_t size) {
  return allocate(size);
}

// Exports the function that follows, with the hook that frees everything once its result has been read.
#define EXPORT(name) \
  EXPORTED_AS("cabi_post_" INTERFACE #name) void after_##name(void *result) { heap_used = 0; } \
  EXPORTED_AS(INTERFACE #name)
