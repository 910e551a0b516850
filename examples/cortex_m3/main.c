// Prints the label or value of each row or window, and its scores. A real device would read its
// sensors; this one reads the file rows.bin from the host, through semihosting.
#include <stdio.h>

#include "model.h"

static void print(const int32_t* scores) {
#if HAS_CLASSES
  printf("%s:", model_label(model_class(scores)));
#else
  printf("%.6g:", model_value(scores, 0));
#endif
  for (int v = 0; v < MODEL_N_OUTPUTS; ++v) printf(" %ld", (long)scores[v]);
  printf("\n");
}

int main(void) {
  FILE* rows = fopen("rows.bin", "rb");
  if (rows == NULL) {
    perror("rows.bin");
    return 1;
  }
  int32_t scores[MODEL_N_OUTPUTS];
#ifdef MODEL_HOP
  static model_state state;
  model_sample sample[MODEL_N_CHANNELS];
  while (fread(sample, sizeof sample, 1, rows) == 1) {
    if (model_push(&state, sample, scores)) print(scores);
  }
#else
  float row[MODEL_N_COLUMNS];
  while (fread(row, sizeof row, 1, rows) == 1) {
    model_scores(row, scores);
    print(scores);
  }
#endif
  return 0;
}
