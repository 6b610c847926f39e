"""Builds real FMUs: FMI 2 with pythonfmu, and FMI 3 from C."""

import shutil
import sys
import zipfile

from support.benches import ROOT
from support.emulators import run_command

MODEL_EXAMPLES = ROOT / "examples/models"
FMI3_DESCRIPTION = """<?xml version="1.0" encoding="UTF-8"?>
<fmiModelDescription fmiVersion="3.0" modelName="lag3" instantiationToken="lag3">
  <CoSimulation modelIdentifier="lag3"/>
  <ModelVariables>
    <Float64 name="time" valueReference="0" causality="independent"/>
    <Float64 name="lag.tau" valueReference="1" causality="parameter" variability="fixed" start="1"/>
    <Float64 name="u" valueReference="2" causality="input" start="0 0.5"><Dimension start="2"/></Float64>
    <Float64 name="y" valueReference="3" causality="output" initial="exact" start="0"><Alias name="level"/></Float64>
    <Int32 name="step_count" valueReference="4" causality="output"/>
  </ModelVariables>
  <ModelStructure><Output valueReference="3"/><Output valueReference="4"/></ModelStructure>
</fmiModelDescription>
"""


def copy_model_examples(directory):
    """Copy examples/models, and build Oven.fmu there."""
    shutil.copytree(MODEL_EXAMPLES, directory, dirs_exist_ok=True)
    build_python_fmu(directory / "oven.py")
    return directory


def build_python_fmu(script):
    run_command(sys.executable, "-m", "pythonfmu", "build", "-f", script, "-d", script.parent)


def build_fmi3_lag(directory):
    import fmpy.fmi3

    source = (ROOT / "tests/backends/data/lag3.c").read_text()
    missing = [
        name for name in dir(fmpy.fmi3.FMU3Slave) if name.startswith("fmi3") and f"{name}(" not in source
    ]
    (directory / "lag3.c").write_text(
        source + "".join(f"int {name}(void) {{ return 0; }}\n" for name in missing)
    )
    run_command("cc", "-shared", "-fPIC", directory / "lag3.c", "-lm", "-o", directory / "lag3.so")
    with zipfile.ZipFile(directory / "lag3.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", FMI3_DESCRIPTION)
        library_name = f"binaries/{fmpy.platform_tuple}/lag3{fmpy.sharedLibraryExtension}"
        archive.write(directory / "lag3.so", library_name)
    return directory / "lag3.fmu"
