"""Runs a notebook in a Jupyter kernel of its own, with CPU devices standing in for chips."""

import os
import tempfile

import nbformat
from cells import FINETUNE, ROOT, replaced
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FIND_CHIPS = 'chips = [device for device in jax.devices() if device.platform != "cpu"]'


def run(path, folder, chips=0, edits=(), append=None):
    """Returns the executed notebook. An edit is a cell's id, a text in it, and its replacement."""
    notebook = nbformat.read(path, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    # Even on a machine with a TPU, a test installs nothing.
    edits = [("setup", "\nif packages:", "\nif False:"), *edits]
    if chips == 1 and path == FINETUNE:  # It plans for the default devices, and simulates none.
        edits.append(("devices", '"jax_num_cpu_devices", 8', '"jax_num_cpu_devices", 1'))
    elif chips == 1:  # As with a real chip, the default device is none of the simulated ones.
        edits += [
            ("devices", '"jax_num_cpu_devices", 8', '"jax_num_cpu_devices", 9'),
            ("devices", 'jax.devices("cpu")', 'jax.devices("cpu")[1:]'),
        ]
    if chips:
        edits.append(("devices", FIND_CHIPS, f"chips = jax.devices()[:{chips}]"))
    for name, old, new in edits:
        cells[name].source = replaced(cells[name].source, old, new)
    if append:
        notebook.cells.append(nbformat.v4.new_code_cell(append))

    # The notebook has to work without the settings that the suite gives its own process.
    dropped = ("XLA_FLAGS", "PJRT_NPROC", "JAX_NUM_CPU_DEVICES", "MPLBACKEND")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as scratch:  # A socket's path has to be short.
        manager = AsyncKernelManager(
            transport="ipc",
            ip=f"{scratch}/kernel",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # Leaves only this Python's.
        )
        client = NotebookClient(notebook, manager, timeout=600)
        return client.execute(cwd=str(folder), env=env | {"IPYTHONDIR": scratch}, cleanup_kc=True)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(notebook, stream="stdout"):
    return "".join(output.text for output in outputs(notebook) if output.get("name") == stream)


def plots(notebook):
    return [x.data["image/png"] for x in outputs(notebook) if "image/png" in x.get("data", {})]
