// Reads a row of numbers from the serial port, and answers with its class and that one's
// probability. Make model.h beside this file with `treeattn export MODEL -o model.h`.
#include <Arduino.h>

#include "model.h"

void setup() {
  Serial.begin(9600);
  Serial.println(F("Send a row's numbers, with spaces between them"));
}

void loop() {
  while (Serial.available() && isSpace(Serial.peek())) Serial.read();
  if (!Serial.available()) return;
  float row[MODEL_N_COLUMNS];
  for (float& value : row) value = Serial.parseFloat();
  int32_t scores[MODEL_N_OUTPUTS];
  model_scores(row, scores);
  const int best = model_predict(row);
  Serial.print(model_label(best));
  Serial.print(' ');
  Serial.print(model_probability(scores, best) / 100);
  Serial.println('%');
}
