"""A pump drive on Modbus TCP. MODBUS_HOST and MODBUS_PORT default to those of modbus_server.py."""

import os

from pymodbus.client import ModbusTcpClient

PRESSURE_REGISTER, SPEED_REGISTER = 0, 1  # in mbar, and in 0.01%


class ModbusPump:
    def __init__(self):
        host, port = os.environ.get("MODBUS_HOST", "127.0.0.1"), int(os.environ.get("MODBUS_PORT", "5020"))
        self.client = ModbusTcpClient(host, port=port, timeout=0.1, retries=0)
        if not self.client.connect():
            raise ConnectionError(f"no Modbus server at {host}:{port}")

    def read(self):
        response = self.client.read_holding_registers(PRESSURE_REGISTER)
        return {"pressure": check_response(response).registers[0] / 1000}

    def write(self, outputs):
        check_response(self.client.write_register(SPEED_REGISTER, round(100 * outputs["speed"])))

    def close(self):
        self.client.close()


def check_response(response):
    if response.isError():
        raise OSError(f"the drive answered {response}")
    return response


def connect():
    return ModbusPump()
