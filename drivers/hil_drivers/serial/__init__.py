"""A rig on a serial port: the wire protocol, the connection and flow control."""
