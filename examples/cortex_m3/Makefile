# `make run` trains a model, builds the firmware and runs it on QEMU's Cortex-M3 board.
# To run your own classifier, put its model.h and some float32 rows.bin in the current folder.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
PYTHON ?= python
OPTIMIZE ?= -O2
MAIN ?= $(HERE)main.c
FLAGS := -mcpu=cortex-m3 -mthumb $(OPTIMIZE) -ffunction-sections -fdata-sections -Wall -Wextra -Werror -I.

.PHONY: run
run: firmware.elf rows.bin
	qemu-system-arm -machine mps2-an385 -nographic -monitor none -serial none -icount shift=0 \
	  -semihosting-config enable=on,target=native -kernel firmware.elf

firmware.elf: $(MAIN) $(HERE)startup.c model.o
	arm-none-eabi-gcc $(FLAGS) $^ -T $(HERE)mps2.ld --specs=nano.specs --specs=rdimon.specs \
	  -Wl,--gc-sections -o $@

# Compiling the header as C++ defines the functions that main.c calls.
model.o: model.h
	arm-none-eabi-g++ $(FLAGS) -std=c++17 -fno-exceptions -fno-rtti -fstack-usage -x c++ -c $< -o $@

model.h:
	$(PYTHON) $(HERE)train.py

rows.bin: | model.h
