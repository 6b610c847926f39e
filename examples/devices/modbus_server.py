"""A simulated pump drive on Modbus TCP, on this host only. The optional argument is the port; 0 selects a free one.

The pressure follows the speed through lags of 0.15 s and 0.6 s. Like most drives, it keeps its last command.
"""

import asyncio
import random
import sys
import time

from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

MAX_STEP_S = 0.002


class Pump:
    def __init__(self):
        self.speed, self.pressure, self.time_s = 0.0, 1.0, time.monotonic()  # %, bar

    async def update_registers(self, function_code, start_address, address, count, registers, new_values):
        """The server calls this before each access. Register 0 is the pressure, and 1 the speed command."""
        now_s = time.monotonic()
        while (step_s := min(MAX_STEP_S, now_s - self.time_s)) > 0:
            self.pressure += step_s * (1.0 + 0.06 * self.speed - self.pressure) / 0.6
            self.speed += step_s * (registers[1] / 100 - self.speed) / 0.15
            self.time_s += step_s
        registers[0] = round(1000 * random.gauss(self.pressure, 0.003))


async def serve_pump(port):
    registers = SimData(0, count=2, values=0, datatype=DataType.REGISTERS)
    device = SimDevice(1, [registers], action=Pump().update_registers)
    server = ModbusTcpServer(device, address=("127.0.0.1", port))
    await server.serve_forever(background=True)
    print(server.transport.sockets[0].getsockname()[1], flush=True)
    await server.serving


if __name__ == "__main__":
    asyncio.run(serve_pump(int(sys.argv[1]) if sys.argv[1:] else 5020))
