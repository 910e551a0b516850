// Firmware that measures subject(row) on the rows of rows.bin, each WIDTH values of type VALUE.
// Under `qemu -icount shift=0` an instruction takes a nanosecond, so SysTick counts instructions.
#include <stdint.h>
#include <stdio.h>

#include "subject.h"

#define SYSTICK ((volatile uint32_t*)0xe000e010)
enum { kInstructionsPerTick = 40, kPaintedWords = 4096, kPaint = 0x5a5a5a5a };

int subject(const VALUE* row);

static VALUE row[WIDTH];
volatile int32_t sink;

int main(void) {
  FILE* rows = fopen("rows.bin", "rb");
  SYSTICK[1] = 0xffffff;
  SYSTICK[0] = 5;
  volatile uint32_t* stack;
  __asm__ volatile("mov %0, sp" : "=r"(stack));
  unsigned long ticks = 0, count = 0, deepest = 0;
  for (; fread(row, sizeof row, 1, rows) == 1; ++count) {
    for (int i = 1; i <= kPaintedWords; ++i) stack[-i] = kPaint;
    const uint32_t start = SYSTICK[2];
    sink = subject(row);
    ticks += (start - SYSTICK[2]) & 0xffffff;
    for (unsigned long i = kPaintedWords; i > deepest; --i) {
      if (*(stack - i) != kPaint) deepest = i;
    }
  }
  printf("%lu %lu\n", ticks * kInstructionsPerTick / count, 4 * deepest);
  return 0;
}
