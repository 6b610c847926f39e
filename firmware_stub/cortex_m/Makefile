# Builds the directory that `hil firmware cortex-m` writes, which holds the core and this port.
CC = arm-none-eabi-gcc
CPU = -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16
CFLAGS = -std=c99 -O2 -Wall -Wextra -ffunction-sections

firmware.elf: $(wildcard *.c *.h) link.ld
	$(CC) $(CPU) $(CFLAGS) $(CPPFLAGS) -nostartfiles --specs=nano.specs -Wl,--gc-sections -T link.ld -o $@ *.c
