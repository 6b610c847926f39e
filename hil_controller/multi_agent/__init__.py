"""The `agents` back end: consensus learning under attack (Vamvoudakis, Garcia Carrillo and Hespanha)."""
