"""`numafit inspect`: the hardware as the agent reads it, with no cluster and no privileges."""

import os
from pathlib import Path
from typing import Annotated

import typer

from numafit.errors import InputError
from numafit_cli import output


def command(
    root: Annotated[
        Path,
        typer.Option(metavar="DIR", readable=False, help="The directory that holds sys/ and proc/."),
    ] = Path("/"),
    output_format: output.FormatOption = output.Format.TEXT,
) -> None:
    """Show NUMA nodes, GPUs and RDMA devices, and how close they are to each other."""
    from numafit_agent.hardware import inventory, nvml

    _check_root(root)
    machine = nvml.enrich(inventory.read_machine(root))
    if output_format is output.Format.JSON:
        from numafit_cli import inspect_json

        output.print_json(inspect_json.document(machine))
    else:
        from numafit_cli import inspect_text

        inspect_text.show(machine)


def _check_root(root: Path) -> None:
    from numafit_agent.hardware.tree import Tree

    option = f"--root {output.printable(str(root))}"
    try:
        names = os.listdir(root)
    except FileNotFoundError as error:
        raise InputError(f"{option} does not exist") from error
    except NotADirectoryError as error:
        raise InputError(f"{option} is not a directory; if it is an archive, unpack it first") from error
    except OSError as error:
        raise InputError(f"{option} cannot be read: {error.strerror}") from error
    if Tree(root).is_directory("sys"):
        return
    if os.path.islink(root / "sys"):
        raise InputError(f"{option} has no sys/ directory, only a link that leads to none inside the root")
    advice = (
        "it looks like sys/ itself, so give its parent"
        if "devices" in names
        else "give the directory that holds it"
    )
    raise InputError(f"{option} has no sys/ directory; {advice}")
