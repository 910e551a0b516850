# Builds the sketch for an Uno with Debian's Arduino core, into the current folder. In the Arduino
# IDE, copy model.h into the sketch's folder instead. To use your own classifier, put model.h here.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
PYTHON ?= python
AVR ?= /usr/share/arduino/hardware/arduino/avr
CORE := $(AVR)/cores/arduino
FLAGS := -mmcu=atmega328p -DF_CPU=16000000L -Os -ffunction-sections -fdata-sections \
  -I$(CORE) -I$(AVR)/variants/standard -I.
USED := main.cpp HardwareSerial.cpp HardwareSerial0.cpp Print.cpp Stream.cpp abi.cpp hooks.c wiring.c

wine.elf: $(HERE)wine/wine.ino model.h
	avr-g++ $(FLAGS) -std=gnu++11 -Wall -Wextra -Werror -x c++ -c $< -o wine.o
	avr-gcc $(FLAGS) -std=gnu++11 -w -Wl,--gc-sections wine.o $(addprefix $(CORE)/,$(USED)) -o $@
	avr-size $@

model.h:
	$(PYTHON) $(HERE)../cortex_m3/tables.py wine
	$(PYTHON) -m treeattn fit wine.train.csv -o model.tam --max-bytes 512
	$(PYTHON) -m treeattn export model.tam -o $@
