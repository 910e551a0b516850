// The Cortex-M3's vector table, and the step from reset to the C library's start-up code.
#include <stdlib.h>
#include <string.h>

extern char stack_top[], data_in_flash[], data_start[], data_end[];
void _start(void);

static void reset(void) {
  memcpy(data_start, data_in_flash, data_end - data_start);
  _start();
}

static void fault(void) { _Exit(2); }

__attribute__((section(".vectors"), used)) static const struct {
  char* stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
