// A step in C: the values under /flags/ change from on and off to true and false.
#include "step.h"

static const bytes FLAGS = TEXT("/flags/");
static const bytes SPELLINGS[2][2] = {[UP] = {TEXT("on"), TEXT("off")}, [DOWN] = {TEXT("true"), TEXT("false")}};

static direction going;

// Which of the spellings that this direction replaces the value is, or -1.
static int spelling_of(bytes value) {
  for (int which = 0; which < 2; which++) {
    bytes known = SPELLINGS[going][which];
    size_t same = 0;
    while (same < value.count && same < known.count && value.items[same] == known.items[same]) same++;
    if (same == value.count && same == known.count) return which;
  }
  return -1;
}

EXPORT(describe) const about *describe(void) {
  static const about self = {TEXT("flags"), TEXT("1.0.0"), TEXT("Respells the flags under /flags/")};
  return &self;
}

EXPORT(configure) const configured *configure(const char *config, size_t length, direction way) {
  static const configured accepted = {
      .ok = {.checks = {&FLAGS, 1}, .reads = {&FLAGS, 1}, .writes = {&FLAGS, 1}, .needs_values = true, .reversible = true}};
  static const configured rejected = {.failed = true, .reason = TEXT("this step takes no config")};
  going = way;
  return length == sizeof "{}" - 1 ? &accepted : &rejected;
}

EXPORT(check) const checked *check(const entry *batch, size_t count) {
  static const checked fine = {}, veto = {.failed = true, .reason = TEXT("a flag has an unknown value")};
  for (size_t at = 0; at < count; at++)
    if (spelling_of(batch[at].value) < 0) return &veto;
  return &fine;
}

EXPORT(transform) const transformed *transform(const entry *batch, size_t count) {
  static transformed result;
  result.ok = (changes){allocate(count * sizeof(change)), 0};
  for (size_t at = 0; at < count; at++) {
    int which = spelling_of(batch[at].value);
    if (which >= 0)
      result.ok.items[result.ok.count++] = (change){.entry = at, .action = REPLACE, .replace = SPELLINGS[!going][which]};
  }
  return &result;
}
