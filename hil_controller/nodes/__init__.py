"""The nodes of a run. They hold no sockets and never sleep, so real time and virtual time share them."""
