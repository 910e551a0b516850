// Prints each row's label or value, and its scores. A real device would read its sensors; this one
// reads the file rows.bin from the host, through semihosting.
#include <stdio.h>

#include "model.h"

static void print_prediction(const float* row) {
#if HAS_CLASSES
  printf("%s:", model_label(model_predict(row)));
#else
  double values[MODEL_N_OUTPUTS];
  model_predict(row, values);
  printf("%.6g:", values[0]);
#endif
}

int main(void) {
  FILE* rows = fopen("rows.bin", "rb");
  if (rows == NULL) {
    perror("rows.bin");
    return 1;
  }
  float row[MODEL_N_COLUMNS];
  while (fread(row, sizeof row, 1, rows) == 1) {
    print_prediction(row);
    int32_t scores[MODEL_N_OUTPUTS];
    model_scores(row, scores);
    for (int v = 0; v < MODEL_N_OUTPUTS; ++v) printf(" %ld", (long)scores[v]);
    printf("\n");
  }
  return 0;
}
