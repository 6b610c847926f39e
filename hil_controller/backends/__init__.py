"""One back end for each plant kind, and the node topology that they share."""
