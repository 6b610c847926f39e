"""HTML reports (Jinja2 and matplotlib) and JUnit XML."""
