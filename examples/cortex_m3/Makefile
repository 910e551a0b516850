# From a CSV file to firmware on QEMU's Cortex-M3 board. All that is made goes to the current folder.
#   make run      prints what the firmware predicts for each row of $(TABLE).test.csv
#   make check    compares that with Python
# TABLE is wine, breast_cancer, diabetes, motion, or the stem of your own .train.csv and .test.csv.
# motion is a recording, as your own is if FIT has --window. The firmware then reads it as a stream.
# To run a model that you already have, put its model.h and some float32 rows.bin here.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
TABLE ?= wine
FIT ?= --max-bytes 512 $(if $(filter motion,$(TABLE)),--window 64 --hop 32)
PYTHON ?= python
OPTIMIZE ?= -O2
MAIN ?= $(HERE)main.c
CPU ?= cortex-m3
FLAGS := -mcpu=$(CPU) -mthumb $(OPTIMIZE) -ffunction-sections -fdata-sections -Wall -Wextra -Werror -I.
QEMU := qemu-system-arm -machine mps2-an385 -nographic -monitor none -serial none -icount shift=0 \
  -semihosting-config enable=on,target=native -kernel firmware.elf

# A model that was fitted with other settings is fitted again.
SETTINGS := model.settings-$(firstword $(shell echo '$(TABLE) $(FIT)' | cksum))
STALE := $(filter-out $(SETTINGS),$(wildcard model.settings-*))

.PHONY: run check clean $(STALE)
.SECONDARY:

run: firmware.elf rows.bin
	$(QEMU)

check: firmware.elf rows.bin
	$(QEMU) | diff expected.txt -
	@echo "The firmware and Python agree on all $$(wc -l < expected.txt) rows"

clean:
	rm -f firmware.elf model.h model.o model.su model.tam model.settings-* rows.bin expected.txt

firmware.elf: $(MAIN) $(HERE)startup.c model.o
	arm-none-eabi-gcc $(FLAGS) -DMODEL_EXTERN -DHAS_CLASSES=$$(grep -c 'MODEL_N_CLASSES =' model.h) $^ \
	  -T $(HERE)mps2.ld --specs=nano.specs --specs=rdimon.specs -u _printf_float -Wl,--gc-sections -o $@

# Compiling the header itself defines the functions that main.c calls.
DIALECT ?= -x c -std=c99
model.o: model.h
	arm-none-eabi-gcc $(FLAGS) $(DIALECT) -fstack-usage -c $< -o $@

model.h: model.tam
	$(PYTHON) -m treeattn export $< -o $@

rows.bin: model.tam $(TABLE).test.csv
	$(PYTHON) -m treeattn eval $^
	$(PYTHON) $(HERE)rows.py $^

model.tam: $(TABLE).train.csv $(STALE)
	$(PYTHON) -m treeattn fit $< -o $@ $(FIT)
	@rm -f $(STALE) && touch $(SETTINGS)

%.train.csv %.test.csv:
	$(PYTHON) $(HERE)tables.py $*
